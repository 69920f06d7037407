// Short names for the API's types. `npm run types` generates `openapi.d.ts` from `docs/openapi.json`,
// so the lint fails when the console reads a field that the API does not have.

import type { components } from "./openapi.js";

type Schemas = components["schemas"];

export type Ability = Schemas["Ability"];
export type Alert = Schemas["Alert"];
export type Amounts = Schemas["Amounts"];
export type Artifact = Schemas["ArtifactInfo"];
export type AuditRecord = Schemas["AuditRecord"];
export type Capacity = Schemas["Capacity"];
export type Figures = Schemas["Figures"];
export type NamedFigures = Schemas["Named"];
export type Headroom = Schemas["Headroom"];
export type Host = Schemas["HostInfo"];
export type HostInstance = Schemas["HostInstance"];
export type Instance = Schemas["InstanceInfo"];
export type Job = Schemas["JobInfo"];
export type JobEvent = Schemas["Tagged"];
export type Keeper = Schemas["KeeperInfo"];
export type LogLine = Schemas["LogLine"];
export type Quota = Schemas["QuotaInfo"];
export type Stats = Schemas["Stats"];
export type Status = Schemas["FleetStatus"];
export type Stream = Schemas["Stream"];
export type Submitted = Schemas["Submitted"];
export type Sync = Schemas["SyncInfo"];
export type SyncHost = Schemas["SyncHost"];
export type Version = Schemas["VersionInfo"];
export type Why = Schemas["Why"];
export type Workload = Schemas["WorkloadInfo"];
export type Zone = Schemas["ZoneInfo"];

export type Page<T> = Omit<Schemas["Page"], "items"> & { items: T[] };
/** The schema leaves `request` open, since it is either a job or a change. */
export type Pending = Schemas["Pending"] & { request: { flow?: string } };
export type StepEvent = Extract<JobEvent, { event: "step" }>;
export type OutputEvent = Extract<JobEvent, { event: "output" }>;
export type Counts = Record<string, number>;

/** What a page is drawn from. `signal` aborts when the user leaves the page. */
export type Visit = { signal: AbortSignal; argument: string; me: Status };
export type View = (visit: Visit) => Node[];
