// Tells the server of clicks on `[data-send]` and of typed text, and stops too large an upload.
export default function ({ data: room, setStateValue }) {
  // The time tells a second click on the same thing from the first.
  const send = (name, value) => setStateValue(name, { value, time: performance.now() });

  function onClick({ target }) {
    if (target.matches("[data-send]")) send(target.dataset.send, target.value);
    // Streamlit's own link keeps the session, where another would load the page anew.
    if (target.matches("[data-open]")) document.querySelector(".st-key-open a")?.click();
  }

  // Streamlit drops a box's last edit if the click that leaves the box also leaves the screen.
  function onTyped({ target }) {
    const box = target.closest("[data-testid=stTextArea]")?.closest("[class*=st-key-]");
    if (box) send("typed", `${box.className.match(/st-key-(\w+)/)[1]} ${target.value}`);
  }

  function onFiles(event) {
    if (!event.target.closest("[data-testid=stFileUploader]")) return;
    const files = [...(event.dataTransfer ?? event.target).files];
    const bytes = files.reduce((sum, file) => sum + file.size, 0);
    if (files.length <= room.files && bytes <= room.bytes) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.dataTransfer) event.target.dispatchEvent(new DragEvent("dragleave", event));
    else event.target.value = "";
    send("refused", String(files.length));
  }

  const listening = new AbortController();
  const options = { capture: true, signal: listening.signal };
  window.stopListening?.(); // This function runs again whenever `room` changes.
  window.stopListening = () => listening.abort();
  document.addEventListener("click", onClick, options);
  document.addEventListener("change", onTyped, options);
  document.addEventListener("change", onFiles, options);
  document.addEventListener("drop", onFiles, options);
}
