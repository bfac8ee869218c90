// Whatever comes from the node is set as text, never as markup.
const sections = new Map();
const sleep = (ms) => new Promise((done) => setTimeout(done, ms));
const element = (tag, text) => Object.assign(document.createElement(tag), { textContent: text });

// The next picture is asked for only once the last is shown, so a slow browser or link skips frames.
async function follow(camera, figure) {
  const image = figure.querySelector("img");
  let after = 0;
  for (;;) {
    try {
      if (document.hidden || !figure.offsetParent) throw new Error("not shown");
      const answer = await fetch(`picture?${new URLSearchParams({ camera, name: figure.dataset.name, after })}`);
      if (!answer.ok) throw new Error(answer.statusText);
      if (answer.status === 204) continue;
      after = answer.headers.get("Number");
      const before = image.src;
      image.src = URL.createObjectURL(await answer.blob());
      URL.revokeObjectURL(before);
      await image.decode();
    } catch {
      await sleep(500);
    }
  }
}

function sectionOf(name) {
  if (!sections.has(name)) {
    const section = document.querySelector("template").content.firstElementChild.cloneNode(true);
    section.querySelector(".name").textContent = name;
    sections.set(name, document.body.appendChild(section));
    for (const figure of section.querySelectorAll("figure")) follow(name, figure);
  }
  return sections.get(name);
}

function setTrust(section, live, problem) {
  section.classList.toggle("stale", !live);
  section.querySelector(".trust").textContent = problem || "trusted";
  section.querySelector(".trust").classList.toggle("good", !problem);
}

function show(camera) {
  const section = sectionOf(camera.name);
  const shadow = camera.mode === "shadow";
  setTrust(section, camera.live, !camera.live ? "no frames" : camera.trusted ? "" : `not trusted: ${camera.reason}`);
  section.classList.toggle("shadow", shadow);
  section.querySelector("figcaption").textContent = shadow ? "frozen, as published" : "the published mask";
  section.querySelector(".figures").textContent = !camera.mode ? "" : [
    `${camera.method} (${camera.preset}), mode ${camera.mode}`,
    `${camera.frames_hz.toFixed(1)} frames, ${camera.masks_hz.toFixed(1)} masks and ${camera.steps_hz.toFixed(1)} steps a second`,
    `latency ${camera.latency_ms.toFixed(0)} ms`,
    `revision ${camera.model_revision}`,
    ...(shadow ? [`${(100 * camera.disagreement).toFixed(1)}% of the pixels differ`] : []),
  ].join(" · ");
  section.querySelector(".legend").replaceChildren(...camera.legend.map(({ name, colour }) => {
    const entry = element("span", name);
    entry.prepend(element("i", ""));
    entry.firstChild.style.background = colour;
    return entry;
  }));
  section.querySelector(".events").replaceChildren(...camera.events.map(({ time, text }) => element("li", `${time} ${text}`)));
}

(async () => {
  const note = document.getElementById("note");
  for (;;) {
    try {
      const cameras = await (await fetch("state", { signal: AbortSignal.timeout(5000) })).json();
      note.textContent = "No usp node is running, or it has another ROS_DOMAIN_ID than usp view.";
      note.hidden = cameras.length > 0;
      cameras.forEach(show);
    } catch {
      note.textContent = "usp view does not answer.";
      note.hidden = false;
      sections.forEach((section) => setTrust(section, false, "no connection"));
    }
    await sleep(300);
  }
})();
