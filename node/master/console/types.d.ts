// The parts of the API's answers that the console reads. `docs/openapi.json` has them whole.

export type Page<T> = { items: T[]; next?: string };
export type Counts = Record<string, number>;
export type View = (signal: AbortSignal, argument: string) => Node[];

export interface Status {
  leader: string;
  version: string;
  hosts: number;
  online: number;
  running_jobs: number;
  masters: number;
  masters_online: number;
  alerts: number;
  pending: number;
  user: string;
  can: string[];
}
export interface Zone {
  zone: string;
  parent: string | null;
  hosts: number;
  online: number;
  relays: { host: string; state: string; links: number }[];
}
export interface Host {
  host: string;
  ip: string | null;
  zone: string;
  online: boolean;
  version: string | null;
  labels: Record<string, string>;
  facts: Record<string, string>;
}
export interface Job {
  id: string;
  kind: string;
  description: string;
  user: string;
  created: string;
  hosts: number;
  summary: Counts | null;
  flow?: string;
  error?: string;
  paused?: boolean;
  awaits_approval?: boolean;
  waiting_for?: { hosts: string; message: string }[];
  left_out?: string;
}
export interface Pending {
  id: string;
  user: string;
  created: string;
  hosts?: string;
  request: { flow?: string };
  files?: { file: string; name: string; size_bytes: number; text: string; omitted_bytes: number }[];
  input?: { open: boolean };
}
export interface Alert {
  alert: string;
  subject: string;
  detail: string;
  since: string;
  resolved?: string;
}
export interface AuditRecord {
  number: number;
  time: string;
  actor: string;
  action: string;
  job?: string;
  detail: string;
}
export interface Figures {
  name: string;
  jobs: number;
  jobs_ok: number;
  results: number;
  success_rate: number | null;
  p50_seconds: number | null;
  p90_seconds: number | null;
  p99_seconds: number | null;
  size_bytes: number;
  received_bytes: number;
  saved_by_deltas_bytes: number;
  saved_by_swarm_bytes: number;
}
export interface Headroom {
  name: string;
  headroom: number | null;
  limit: string | null;
  peak_bytes_per_second: number;
  load: (number | null)[];
  trend: string | null;
}
export interface Stats {
  total: Figures;
  periods: Figures[];
  zones: Figures[];
  users: Figures[];
  kinds: Figures[];
  failing_hosts: { host: string; failures: number }[];
  relays: Headroom[];
  borders: Headroom[];
}

type Tag = { step?: string; each?: string; job?: string };
export type StepEvent = Tag & {
  event: "step";
  step: string;
  status: string;
  kind: string;
  text: string;
  parent?: string;
  hosts?: number;
  seconds?: number;
  error?: string;
  note?: string;
};
export type JobEvent =
  | StepEvent
  | (Tag &
      (
        | { event: "job"; hosts: number }
        | {
            event: "output";
            host: string;
            stream: string;
            offset: number;
            text?: string;
            base64?: string;
          }
        | {
            event: "cut";
            host: string;
            stream: string;
            offset: number;
            bytes: number;
            reason: string;
          }
        | { event: "progress"; host: string; done_bytes: number; total_bytes: number }
        | { event: "result"; host: string; status: string; error?: string }
        | { event: "paused" | "summary" }
      ));
