// Lines for the host's log, which adds the pipeline and the message.

import { host } from "./host.js";

/**
 * @param {import("caddis:handler/log@0.1.1").Level} level
 * @returns {(text: string) => void}
 */
const at = (level) => (text) => host().log.write(level, String(text));

export const trace = at("trace");
export const debug = at("debug");
export const info = at("info");
export const warn = at("warn");
export const error = at("error");
