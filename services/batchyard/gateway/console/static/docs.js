// Starts Swagger UI, whose files come from the package fastapi-offline.

document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);

SwaggerUIBundle({
  dom_id: "#docs",
  url: "openapi.json",
  deepLinking: true,
  validatorUrl: null,
  // The document's paths start at the root, which behind a proxy's prefix is not the gateway.
  requestInterceptor(request) {
    const root = `${location.origin}/`;
    const gateway = new URL(".", location.href).href;
    if (request.url.startsWith(root) && !request.loadSpec)
      request.url = gateway + request.url.slice(root.length);
    return request;
  },
});
