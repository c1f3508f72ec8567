// The anywidget module: it shows the HTML that Python sends, and sends back what is clicked.

const PLOTLY = Symbol.for("workbench.plotly");

// Plotly comes from the kernel, once for the page, when the first plot is drawn.
function fetchPlotly(model) {
  globalThis[PLOTLY] ??= new Promise((resolve) => {
    model.on("msg:custom", async ({ kind }, buffers) => {
      if (kind !== "plotly") return;
      const url = URL.createObjectURL(new Blob(buffers, { type: "text/javascript" }));
      const others = globalThis.Plotly;
      await import(url);
      URL.revokeObjectURL(url);
      resolve(globalThis.Plotly);
      globalThis.Plotly = others ?? globalThis.Plotly;
    });
    model.send({ action: "plotly" });
  });
  return globalThis[PLOTLY];
}

// One message is with the kernel at a time, and of a slider's waiting positions only the last is sent.
function messageQueue(model, root) {
  const waiting = [];
  let unanswered = false;
  function next() {
    unanswered = waiting.length > 0;
    root.ariaBusy = String(unanswered);
    if (unanswered) model.send(waiting.shift());
  }
  model.on("msg:custom", ({ kind }) => kind === "done" && next());
  return (message) => {
    const last = waiting.at(-1);
    if (message.action === "resize" && last?.action === "resize" && last.name === message.name) waiting.pop();
    waiting.push(message);
    if (!unanswered) next();
  };
}

function render({ model, el }) {
  el.innerHTML = model.get("frame");
  const root = el.firstElementChild;
  const send = messageQueue(model, root);
  const viewport = wire(root, send);
  const slots = [...root.querySelectorAll("[data-slot]")];

  function fill(slot) {
    morph(slot, model.get(`${slot.dataset.slot}_html`));
    if (slot.dataset.slot === "graph") viewport.redrawn();
    if (slot.dataset.slot === "run") drawPlots(slot, () => fetchPlotly(model), send);
  }

  function show() {
    for (const slot of slots) slot.hidden = !model.get("showing").includes(slot.dataset.slot);
    drawPlots(root, () => fetchPlotly(model), send);
  }

  for (const slot of slots) {
    model.on(`change:${slot.dataset.slot}_html`, () => fill(slot));
    fill(slot);
  }
  model.on("change:showing", show);
  show();
  // A refused value leaves the HTML as it was, so the controls are put back here.
  model.on("msg:custom", ({ kind }) => {
    if (kind !== "done" || root.ariaBusy === "true") return;
    slots.filter((slot) => slot.dataset.slot === "sizes").forEach(fill);
  });
}

export default { render };
