// A step of the build. The compiler's splicer is WebAssembly that grows its memory in small steps, and
// Node collects garbage at each, for about half of a build. So its memory is grown here, in one step.

import { resolve } from "node:path";
import { pathToFileURL } from "node:url";

const PACKAGE = "node_modules/@bytecodealliance/componentize-js";
const ROOM_BYTES = 448 << 20;

export async function makeRoomToSplice() {
  const file = resolve(PACKAGE, "lib/spidermonkey-embedding-splicer.js");
  try {
    const { splicer } = await import(pathToFileURL(file).href);
    splicer.stubWasi(new Uint8Array(ROOM_BYTES), [], "", undefined, undefined);
  } catch {
    // It refuses those zeros, and keeps the room. A compiler that has no such file is only slower.
  }
}
