// With no kernel to ask, the report has an inspector ready for each box.

const root = document.body;
const boxKeys = new Map(Object.entries(JSON.parse(root.dataset.boxKeys)));
const viewport = wire(root, receive);

function receive({ action, key, name }) {
  const wanted = JSON.stringify(action === "reveal" ? boxKeys.get(name) : key);
  for (const body of root.querySelectorAll(".wb-viewport [data-do]")) {
    body.parentNode.classList.toggle("selected", JSON.stringify(JSON.parse(body.dataset.do).key) === wanted);
  }
  for (const template of root.querySelectorAll("template")) {
    if (JSON.stringify(JSON.parse(template.dataset.key)) !== wanted) continue;
    root.querySelector('[data-slot="inspector"]').replaceChildren(template.content.cloneNode(true));
  }
  if (action === "reveal") viewport.slot.scrollIntoView({ block: "nearest" });
  viewport.redrawn();
}

drawPlots(root, () => Plotly, receive);
