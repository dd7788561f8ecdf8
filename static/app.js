// Every page works without this. It only saves a reload here and there.

for (const preset of document.querySelectorAll("[data-fills]")) {
  preset.addEventListener("click", (event) => {
    event.preventDefault();
    const input = document.getElementById(preset.dataset.fills);
    input.value = preset.dataset.value;
    input.focus();
  });
}

// A payment that is still under way shows its outcome as soon as there is one.
const watched = document.querySelector("[data-watch]");
async function look(round) {
  try {
    const html = await (await fetch(location.href)).text();
    const latest = new DOMParser().parseFromString(html, "text/html").querySelector("[data-watch]");
    if (latest?.dataset.watch !== watched.dataset.watch) return location.reload();
  } catch {
    // Offline for a moment; the next round will tell.
  }
  if (round < 120) setTimeout(look, 1000 + 250 * round, round + 1);
}
if (watched) setTimeout(look, 1000, 1);

// The server makes a second send harmless; this shows that the first is under way.
addEventListener("submit", (event) => {
  if (event.target.method === "post") event.target.setAttribute("aria-busy", "true");
});
addEventListener("pageshow", () => {
  for (const form of document.forms) form.removeAttribute("aria-busy");
});

for (const block of navigator.clipboard ? document.querySelectorAll(".copyable") : []) {
  const button = Object.assign(document.createElement("button"), {
    type: "button",
    className: "copy plain small",
    textContent: "Copy",
  });
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(block.firstElementChild.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  block.append(button);
}
