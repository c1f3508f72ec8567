// The anywidget module: it shows the HTML that Python sends, and sends back what is clicked.

const PLOTLY = Symbol.for("workbench.plotly");

// Plotly comes from the kernel, once for the page, when the first plot is drawn.
function plotlyLoader(model) {
  let loading;
  const load = (resolve) => {
    model.on("msg:custom", async ({ kind }, buffers) => {
      if (kind !== "plotly") return;
      const url = URL.createObjectURL(new Blob(buffers, { type: "text/javascript" }));
      const others = globalThis.Plotly;
      await import(url);
      URL.revokeObjectURL(url);
      resolve((globalThis[PLOTLY] ??= globalThis.Plotly));
      globalThis.Plotly = others ?? globalThis.Plotly;
    });
    model.send({ action: "plotly" });
  };
  return () => globalThis[PLOTLY] ?? (loading ??= new Promise(load));
}

// A slider moves faster than the kernel answers. Until it does, only the last position is kept.
function sender(model, root, whenIdle) {
  let unanswered = 0;
  let held = null;
  function post(message) {
    root.ariaBusy = "true";
    unanswered += 1;
    model.send(message);
  }
  function release() {
    if (held) post(held);
    held = null;
  }
  model.on("msg:custom", ({ kind }) => {
    if (kind !== "done") return;
    unanswered = Math.max(unanswered - 1, 0); // another view of the widget may have asked
    release();
    root.ariaBusy = String(unanswered > 0);
    if (!unanswered) whenIdle();
  });
  return (message) => {
    const isSlide = message.action === "resize";
    if (!isSlide || held?.name !== message.name) release();
    if (isSlide && unanswered) held = message;
    else post(message);
  };
}

function render({ model, el }) {
  el.innerHTML = model.get("frame");
  const root = el.firstElementChild;
  const slots = [...root.querySelectorAll("[data-slot]")];
  // A refused size leaves the HTML as it was, so no change of it would put the controls back.
  const send = sender(model, root, () => slots.filter((slot) => slot.dataset.slot === "sizes").forEach(fill));
  const viewport = wire(root, send);
  const loadPlotly = plotlyLoader(model);

  // Otherwise JupyterLab takes Enter, the arrows and letters for its own commands. Saving and running still reach it.
  root.addEventListener("keydown", (event) => {
    if (!(event.ctrlKey || event.metaKey || (event.shiftKey && event.key === "Enter"))) event.stopPropagation();
  });

  function fill(slot) {
    morph(slot, model.get(`${slot.dataset.slot}_html`));
    if (slot.dataset.slot === "graph") viewport.redrawn();
    drawPlots(slot, loadPlotly, send, savePlot);
  }

  // For the picture that a saved notebook keeps.
  async function savePlot(plotly, element) {
    const { drawn } = element;
    const svg = await plotly.toImage(element, { format: "svg", imageDataOnly: true, width: 760, height: 370 });
    if (drawn === element.drawn) send({ action: "plotted", svg });
  }

  function show() {
    const hadFocus = root.contains(document.activeElement);
    for (const slot of slots) slot.hidden = !model.get("showing").includes(slot.dataset.slot);
    if (hadFocus && document.activeElement.closest("[hidden]")) root.querySelector("[aria-selected=true]").focus();
  }

  for (const slot of slots) {
    model.on(`change:${slot.dataset.slot}_html`, () => fill(slot));
    fill(slot);
  }
  model.on("change:showing", show);
  show();
}

export default { render };
