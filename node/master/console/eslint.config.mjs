import css from "@eslint/css";
import js from "@eslint/js";
import globals from "globals";

export default [
  {
    ...js.configs.recommended,
    files: ["**/*.js", "*.mjs"],
    languageOptions: { globals: globals.browser },
  },
  { ...css.configs.recommended, files: ["*.css"], language: "css/css" },
];
