// Saves text as a file, once. It has no address on the server that another visitor could open.
let saved;

export default function ({ data: { name, text, id } }) {
  if (id === saved) return;
  saved = id;
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
