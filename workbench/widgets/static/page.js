// What the live workbench and the report share. An element's `data-do` holds the message that using it sends.

function wire(root, send) {
  const slot = root.querySelector('[data-slot="graph"]');
  const viewport = slot && new Viewport(slot);
  const sendFor = (element, values = {}) => send({ ...values, ...JSON.parse(element.dataset.do) });
  const sendForm = (form) => sendFor(form, Object.fromEntries(new FormData(form)));

  function slide(slider, dragging) {
    const stops = JSON.parse(slider.beingEdited || slider.dataset.stops);
    sendFor(slider, { value: String(stops[slider.value]), dragging });
  }

  function press(element) {
    if (element.matches("[data-resets-view]")) viewport.reset();
    if (element.matches(".control")) viewport.justFolded = element.parentNode.querySelector(".body").dataset.do;
    sendFor(element);
  }

  root.addEventListener("click", ({ target }) => {
    const pressed = target.closest("button[data-do], [role=button]");
    if (pressed) press(pressed);
    else if (target.matches("[data-copy]")) copy(target);
  });
  root.addEventListener("dblclick", ({ target }) => {
    const control = target.closest(".wb-viewport .body")?.parentNode.querySelector(".control");
    if (control) press(control);
  });
  root.addEventListener("keydown", (event) => {
    if (event.target.matches("[role=button]") && [" ", "Enter"].includes(event.key)) {
      event.preventDefault();
      press(event.target);
    } else if (event.key === "Escape" && slot?.contains(event.target)) send({ action: "select", key: null });
  });
  root.addEventListener("submit", (event) => {
    event.preventDefault();
    sendForm(event.target);
  });
  root.addEventListener("input", ({ target }) => {
    // A redraw must not take back what is being typed or dragged, nor change the stops under the thumb.
    target.beingEdited ||= target.dataset.stops ?? true;
    if (target.type === "range") slide(target, true);
  });
  root.addEventListener("change", ({ target }) => {
    if (target.type === "range") slide(target, false);
    else if (target.matches("[data-eager] *")) sendForm(target.form);
    else if (target.dataset.do) sendFor(target, { [target.name]: target.value });
    target.beingEdited = false;
  });
  return viewport;
}

async function copy(button) {
  const code = button.parentNode.nextElementSibling;
  getSelection().selectAllChildren(code); // where the clipboard is closed to pages, the text is at least selected
  await navigator.clipboard?.writeText(code.textContent).then(
    () => (button.textContent = "Copied"),
    () => {},
  );
}

async function drawPlots(root, loadPlotly, send, whenDrawn) {
  for (const element of root.querySelectorAll("[data-figure]")) {
    const plotly = await loadPlotly();
    if (element.drawn === element.dataset.figure) continue;
    const isNew = !element.drawn;
    const { data, layout } = JSON.parse((element.drawn = element.dataset.figure));
    const font = { family: getComputedStyle(element).fontFamily, size: 12 };
    await plotly.react(element, data, { ...layout, font }, { displayModeBar: false });
    whenDrawn?.(plotly, element);
    if (!isNew) continue;
    element.on("plotly_click", ({ points: [point] }) => point.customdata && send({ action: "reveal", name: point.customdata }));
    new ResizeObserver(() => element.offsetWidth && plotly.relayout(element, { autosize: true })).observe(element);
  }
}
