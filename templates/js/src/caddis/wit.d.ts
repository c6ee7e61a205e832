// The imports of wit/handler.wit, as jco presents them. A failed call throws an error whose
// `payload` is `{ tag, val }`.

declare module "caddis:handler/config@0.1.1" {
  export function get(key: string): string | undefined;
}

declare module "caddis:handler/log@0.1.1" {
  export type Level = "trace" | "debug" | "info" | "warn" | "error";

  export function write(level: Level, text: string): void;
}

declare module "caddis:handler/kv@0.1.1" {
  export type Entry = { value: Uint8Array; revision: bigint };

  export function get(bucket: string, key: string): Entry | undefined;
  export function put(bucket: string, key: string, value: Uint8Array): bigint;
  export function create(bucket: string, key: string, value: Uint8Array): bigint;
  export function update(bucket: string, key: string, value: Uint8Array, revision: bigint): bigint;
  function remove(bucket: string, key: string, revision: bigint | undefined): void;
  export { remove as delete };
}

declare module "caddis:handler/http@0.1.1" {
  type Content = { headers: { name: string; value: string }[]; body: Uint8Array };
  export type Request = Content & { method: string; url: string };

  export function send(request: Request): Content & { status: number };
}

declare module "caddis:handler/state@0.1.1" {
  export function get(messageId: string): Uint8Array | undefined;
  export function set(messageId: string, value: Uint8Array | undefined): void;
}

declare module "caddis:handler/timers@0.1.1" {
  export type Output = {
    subject: string;
    headers: { name: string; value: string }[];
    payload: Uint8Array;
    dedupeId?: string;
  };

  export function set(messageId: string, output: Output, dueMs: bigint, name?: string): void;
  export function cancel(messageId: string, name: string): void;
}

declare module "caddis:handler/sql@0.1.1" {
  export type Value =
    | { tag: "null" }
    | { tag: "boolean"; val: boolean }
    | { tag: "integer"; val: bigint }
    | { tag: "real"; val: number }
    | { tag: "text"; val: string }
    | { tag: "bytes"; val: Uint8Array };
  export type Rows = { columns: string[]; rows: Value[][]; affected: bigint };

  export function query(database: string, statement: string, parameters: Value[]): Rows;
}

declare module "caddis:handler/requests@0.1.1" {
  export type Reply = { headers: { name: string; value: string }[]; payload: Uint8Array };

  export function send(subject: string, headers: Reply["headers"], payload: Uint8Array): Reply;
}
