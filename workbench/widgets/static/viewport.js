// Panning is the viewport's own scrolling, so wheels, touch and arrow keys work as they do elsewhere on the page.

const ZOOM_STEP = 1.25;
const LEAST_LEGIBLE_ZOOM = 0.7;

class Viewport {
  constructor(slot) {
    this.slot = slot;
    this.zoom = 1;
    this.followsWidth = true; // until the user zooms
    slot.addEventListener("click", (event) => this.command(event.target.closest("[data-zoom]")?.dataset.zoom));
    slot.addEventListener("keydown", (event) => {
      if (!this.element?.contains(event.target) || event.ctrlKey || event.metaKey) return;
      this.command({ "+": "in", "=": "in", "-": "out", 0: "fit" }[event.key]);
    });
    slot.addEventListener("wheel", (event) => this.pinch(event), { passive: false });
    slot.addEventListener("pointerdown", (event) => this.drag(event));
    new ResizeObserver(() => this.redrawn()).observe(slot);
  }

  get element() {
    return this.slot.querySelector(".wb-viewport");
  }

  get picture() {
    return this.element.querySelector("svg");
  }

  fittingZoom() {
    const { width, height } = this.picture.viewBox.baseVal;
    return { across: (this.element.offsetWidth - 16) / width, down: (this.element.offsetHeight - 4) / height };
  }

  command(name) {
    if (!name) return;
    const { across, down } = this.fittingZoom();
    this.followsWidth = false;
    this.zoomTo({ in: this.zoom * ZOOM_STEP, out: this.zoom / ZOOM_STEP, fit: Math.min(across, down, 1.5) }[name]);
  }

  reset() {
    this.followsWidth = true;
    this.element.scrollTo(0, 0);
    this.redrawn();
  }

  // The point of the picture that is at (x, y) stays there.
  zoomTo(zoom, x, y) {
    const frame = this.element.getBoundingClientRect();
    [x, y] = [x ?? frame.x + frame.width / 2, y ?? frame.y + frame.height / 2];
    const before = this.picture.getBoundingClientRect();
    this.zoom = Math.min(Math.max(zoom, 0.02), 4);
    this.slot.style.setProperty("--zoom", this.zoom);
    const after = this.picture.getBoundingClientRect();
    const scale = after.width / before.width;
    this.element.scrollBy(after.x + (x - before.x) * scale - x, after.y + (y - before.y) * scale - y);
  }

  pinch(event) {
    if (!(event.ctrlKey || event.metaKey) || !this.element?.contains(event.target)) return;
    event.preventDefault();
    this.followsWidth = false;
    this.zoomTo(this.zoom * Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 150), event.clientX, event.clientY);
  }

  drag(start) {
    if (start.pointerType !== "mouse" || start.button || !this.element?.contains(start.target)) return;
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.element;
    if (start.target === this.element && (start.offsetX > clientWidth || start.offsetY > clientHeight)) return; // a scrollbar
    const dragging = new AbortController();
    const move = ({ clientX, clientY }) => {
      const [x, y] = [clientX - start.clientX, clientY - start.clientY];
      if (Math.hypot(x, y) < 4) return;
      this.element.setPointerCapture(start.pointerId); // so that letting go clicks no box
      this.element.scrollTo(scrollLeft - x, scrollTop - y);
    };
    addEventListener("pointermove", move, { signal: dragging.signal });
    addEventListener("pointerup", () => dragging.abort(), { signal: dragging.signal });
  }

  // Scrolls the viewport alone: scrollIntoView would move the notebook too.
  bringIntoView(box) {
    const frame = this.element.getBoundingClientRect();
    const { left, right, top, bottom, width, height } = box.getBoundingClientRect();
    const across = left < frame.left || right > frame.right ? left - frame.left - (frame.width - width) / 2 : 0;
    const down = top < frame.top || bottom > frame.bottom ? top - frame.top - Math.max((frame.height - height) / 2, 12) : 0;
    this.element.scrollBy(across, down);
  }

  redrawn() {
    if (!this.element?.offsetWidth) return;
    if (this.followsWidth) {
      this.zoom = Math.min(1, Math.max(this.fittingZoom().across, LEAST_LEGIBLE_ZOOM));
      this.slot.style.setProperty("--zoom", this.zoom);
    }
    const selected = this.element.querySelector(".selected > .body");
    const folded = [...this.element.querySelectorAll(".body")].find((body) => body.dataset.do === this.justFolded);
    const news = folded ?? (selected?.dataset.do !== this.lastSelected ? selected : null);
    if (news) this.bringIntoView(news);
    [this.lastSelected, this.justFolded] = [selected?.dataset.do, null];
  }
}
