// Reads /openapi.json, asking for the API key if the server wants one, and shows it in Swagger UI.
// The key is kept only in this page's memory.
"use strict";

const root = new URL("..", document.currentScript.src).href;
const keyForm = document.getElementById("key-form");
const headersField = document.getElementById("headers");
const problem = document.getElementById("problem");

// Swagger UI would read a handler's docstring as Markdown and HTML.
const plainText = ({ React }) => ({
  components: {
    Markdown: ({ source }) => React.createElement("div", { className: "plain-text" }, source),
  },
});

function prepareForms(spec) {
  for (const operations of Object.values(spec.paths)) {
    const body = operations.post?.requestBody?.content["multipart/form-data"];
    if (!body) continue;
    const { properties, required = [] } = body.schema;
    body.encoding = {};
    for (const name of body["x-json-fields"] ?? []) {
      properties[name] = { type: "string", description: "As JSON" };
      body.encoding[name] = { contentType: "application/json" };
    }
    // Swagger UI would fill the optional fields with made-up values, such as 0 and "string".
    for (const [name, field] of Object.entries(properties)) {
      if (!required.includes(name) && !("default" in field)) field.examples = [""];
    }
  }
}

// Swagger UI would make up every number of an image's tensor, which freezes the page.
function shortenLongArrays(schema) {
  if (schema === null || typeof schema !== "object") return;
  if (schema.type === "array" && schema.minItems > 32) schema.examples ??= [[]];
  Object.values(schema).forEach(shortenLongArrays);
}

function dropEmptyFields(request) {
  if (request.body instanceof FormData) {
    for (const [name, value] of [...request.body]) {
      if (value === "" || (name !== "data" && value.size === 0)) request.body.delete(name);
    }
  }
  return request;
}

// A handler may read any header, so the schema cannot list them.
function typedHeaders() {
  const headers = {};
  problem.textContent = "";
  for (const line of headersField.value.split("\n")) {
    const match = line.match(/^\s*([\w-]+)\s*:([ -~]*)$/);
    if (match) headers[match[1]] = match[2].trim();
    else if (line.trim()) problem.textContent = `"${line}" is not sent. Write Name: value, in ASCII.`;
  }
  return headers;
}

function prepareRequest(request) {
  Object.assign(request.headers, typedHeaders());
  return dropEmptyFields(request);
}

function show(spec, key) {
  document.getElementById("headers-box").hidden = false;
  prepareForms(spec);
  shortenLongArrays(spec.components.schemas);
  const viewer = SwaggerUIBundle({
    dom_id: "#viewer",
    spec: { ...spec, servers: [{ url: root.replace(/\/$/, "") }] },
    plugins: [plainText],
    requestInterceptor: prepareRequest,
    onComplete: () => key && viewer.preauthorizeApiKey("apiKey", key),
    tryItOutEnabled: true,
    displayRequestDuration: true,
    defaultModelsExpandDepth: 0,
    validatorUrl: null,
  });
}

async function load(key) {
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch(`${root}openapi.json`, { headers, cache: "no-store" });
    const body = await response.json();
    keyForm.hidden = response.status !== 401;
    problem.textContent = response.ok || (!keyForm.hidden && !key) ? "" : body.error;
    if (response.ok) show(body, key);
  } catch (error) {
    problem.textContent = `Cannot read ${root}openapi.json: ${error.message}`;
  }
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  load(document.getElementById("key").value.trim());
});
headersField.addEventListener("input", typedHeaders);
load("");
