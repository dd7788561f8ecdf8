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
