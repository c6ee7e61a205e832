// CommonJS, because only `require` finds the tools through NODE_PATH.
const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  {
    files: ["templates/js/**", "tests/everyday/**", "tests/languages/**", "bench/languages/**"],
    languageOptions: { globals: globals["shared-node-browser"] },
  },
  {
    files: ["bench/rivals/**", "tests/signers/**", "plugins/**"],
    languageOptions: { globals: globals.node },
  },
  {
    files: ["host/admin/console/assets/*.js"],
    languageOptions: { sourceType: "script", globals: globals.browser },
  },
];
