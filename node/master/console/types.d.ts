// Short names for the API's types. `npm run types` generates `openapi.d.ts` from `docs/openapi.json`,
// so the lint fails when the console reads a field that the API does not have.

import type { components } from "./openapi.js";

type Schemas = components["schemas"];

export type Alert = Schemas["Alert"];
export type AuditRecord = Schemas["AuditRecord"];
export type Figures = Schemas["Figures"];
export type NamedFigures = Schemas["Named"];
export type Headroom = Schemas["Headroom"];
export type Host = Schemas["HostInfo"];
export type Job = Schemas["JobInfo"];
export type JobEvent = Schemas["Tagged"];
export type Stats = Schemas["Stats"];
export type Status = Schemas["FleetStatus"];
export type Zone = Schemas["ZoneInfo"];

export type Page<T> = Omit<Schemas["Page"], "items"> & { items: T[] };
/** The schema leaves `request` open, since it is either a job or a change. */
export type Pending = Schemas["Pending"] & { request: { flow?: string } };
export type StepEvent = Extract<JobEvent, { event: "step" }>;
export type Counts = Record<string, number>;
export type View = (signal: AbortSignal, argument: string) => Node[];
