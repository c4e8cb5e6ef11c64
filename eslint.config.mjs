import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".build/", "**/dist/", "**/public/", "site/"] },
  js.configs.recommended,
  {
    languageOptions: { globals: { ...globals.browser, ...globals.worker } },
    rules: { eqeqeq: ["error", "smart"], "no-var": "error", "prefer-const": "error" },
  },
];
