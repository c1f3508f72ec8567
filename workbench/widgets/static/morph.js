// Panels are patched in place, so that focus, scrolling and a slider in mid-drag outlast a redraw.

function morphElement(old, fresh) {
  for (const { name } of [...old.attributes]) {
    const belongsToThePage = name === "open" || "figure" in fresh.dataset;
    if (!fresh.hasAttribute(name) && !belongsToThePage) old.removeAttribute(name);
  }
  if ("figure" in fresh.dataset) {
    old.dataset.figure = fresh.dataset.figure; // the rest is plotly's
    return;
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const { value, checked } = fresh;
  morphChildren(old, fresh);
  if (old.matches("[type=radio]")) old.checked = checked;
  else if (old.matches("input, select, textarea") && !old.beingEdited && old.value !== value) old.value = value;
}

function isSameKind(old, fresh) {
  return old.nodeName === fresh.nodeName && !old.dataset?.figure === !fresh.dataset?.figure;
}

function morphChildren(parent, fresh) {
  const olds = [...parent.childNodes];
  [...fresh.childNodes].forEach((child, place) => {
    const old = olds[place];
    if (!old) parent.append(child);
    else if (!isSameKind(old, child)) old.replaceWith(child);
    else if (old.nodeType === Node.ELEMENT_NODE) morphElement(old, child);
    else if (old.data !== child.data) old.data = child.data;
    olds[place] = null;
  });
  for (const old of olds) old?.remove();
}

// What a control is for. Folding and unfolding a box count as one control, and so do the steps to its repeats.
function purpose(element) {
  const does = element?.dataset?.do;
  return does && `${element.type}${does.replace(/"opened": \w+|"to": -?\d+/, "")}${/"to"/.test(does) ? element.ariaLabel : ""}`;
}

function morph(slot, html) {
  const focused = slot.contains(document.activeElement) ? document.activeElement : null;
  const wanted = purpose(focused);
  const template = document.createElement("template");
  template.innerHTML = html;
  morphChildren(slot, template.content);
  // The end of a long name says the most.
  for (const input of slot.querySelectorAll("input[list]:not(:focus)")) input.scrollLeft = input.scrollWidth;
  if (!focused || (focused === document.activeElement && purpose(focused) === wanted && !focused.disabled)) return;
  const heir = [...slot.querySelectorAll("[data-do]:not(:disabled)")].find((each) => purpose(each) === wanted);
  (heir ?? slot.querySelector("[tabindex], :is(button, select, input):enabled"))?.focus({ preventScroll: true });
}
