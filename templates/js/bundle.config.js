// How jco bundles src/, and the packages that it imports, into the one script of a component.

import { SourceMap } from "node:module";
import { relative, resolve } from "node:path";

import { onlyWhatRuns } from "./src/caddis/bundling.js";
import { makeRoomToSplice } from "./src/caddis/splicing.js";

await makeRoomToSplice();

/**
 * jco swaps in stand-ins for globals that the engine has, such as `Error` and `TextDecoder`. Only
 * those that it lacks are kept.
 * @param {Record<string, any>} options
 */
function keepEngineGlobals(options) {
  const { Buffer, process, setImmediate, clearImmediate } = options.transform.inject;
  const inject = { Buffer, process, setImmediate, clearImmediate };
  return { ...options, transform: { ...options.transform, inject } };
}

/**
 * The bundler may join lines, so each place comes with the column at which it begins.
 * @param {SourceMap} map
 * @param {number} line
 * @param {number} length
 */
function placesIn(map, line, length) {
  /** @type {[number, string][]} */
  const places = [];
  for (let column = length; column >= 0; ) {
    const entry = map.findEntry(line, column);
    if (!("originalLine" in entry && entry.originalSource && entry.generatedLine === line)) break;
    const place = `${relative(".", resolve("dist", entry.originalSource))}:${entry.originalLine + 1}`;
    if (places.at(-1)?.[1] === place) places.pop();
    places.push([entry.generatedColumn, place]);
    // A package may be one long line.
    column = place.includes("node_modules/") ? -1 : entry.generatedColumn - 1;
  }
  return places.map((it) => it.join(" ")).join("\n");
}

/**
 * Appends the source file and line of each line of the bundle, for the stacks in dead letters.
 * @param {unknown} _options
 * @param {Record<string, any>} bundle
 */
function appendSourceLines(_options, bundle) {
  for (const [name, file] of Object.entries(bundle)) {
    if (file.type !== "chunk") {
      // jco refuses anything beside the script.
      if (name.endsWith(".map")) delete bundle[name];
      continue;
    }
    const map = new SourceMap(JSON.parse(file.map.toString()));
    const places = String(file.code)
      .split("\n")
      .map((text, line) => placesIn(map, line, text.length));
    file.code += `\nglobalThis.caddisSourceLines = ${JSON.stringify(places)};\n`;
  }
}

export default {
  // The host supplies these imports.
  external: /^caddis:/,
  transform: { target: "es2023" },
  // Nothing is written to `dir`: the map's paths are relative to it.
  output: { sourcemap: "hidden", dir: resolve("dist") },
  plugins: [
    onlyWhatRuns,
    { name: "caddis", options: keepEngineGlobals, generateBundle: appendSourceLines },
  ],
};
