"use strict";

const all = (root, selector) => [...root.querySelectorAll(selector)];

// Pan and zoom of the one picture in an element.
class Canvas {
  constructor(element) {
    Object.assign(this, { element, x: 0, y: 0, scale: 1, dragged: 0 });
    element.addEventListener("pointerdown", () => (this.dragged = 0));
    element.addEventListener("pointermove", (event) => {
      const last = this.pointer ?? event;
      this.pointer = event;
      if (!(event.buttons & 1) || !(last.buttons & 1)) return;
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      this.dragged += Math.abs(dx) + Math.abs(dy);
      this.pan(dx, dy);
    });
    element.addEventListener("pointerup", () => (this.pointer = null));
    element.addEventListener("pointerleave", () => (this.pointer = null));
    element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  show(svg) {
    this.element.replaceChildren((this.svg = svg));
    this.fit(false);
  }

  // To the width, or else the whole picture.
  fit(whole) {
    const [width, height] = [this.svg.width.baseVal.value, this.svg.height.baseVal.value];
    this.scale = Math.min(1.2, this.element.clientWidth / width, whole ? this.element.clientHeight / height : Infinity);
    [this.x, this.y] = [(this.element.clientWidth - width * this.scale) / 2, 0];
    this.pan(0, 0);
  }

  pan(dx, dy) {
    [this.x, this.y] = [this.x + dx, this.y + dy];
    this.svg.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale})`;
  }

  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const change = Math.min(8, Math.max(0.02, this.scale * factor)) / this.scale;
    this.scale *= change;
    this.pan((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  // Without Ctrl it scrolls the picture to its end, and then the page.
  wheel(event) {
    const [frame, picture] = [this.element.getBoundingClientRect(), this.svg.getBoundingClientRect()];
    const room = event.deltaY > 0 ? picture.bottom - frame.bottom : frame.top - picture.top;
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-event.deltaY / 300), event.clientX - frame.left, event.clientY - frame.top);
    else if (room > 1) this.pan(0, -Math.sign(event.deltaY) * Math.min(room, Math.abs(event.deltaY)));
    else return;
    event.preventDefault();
  }

  reveal(part) {
    const [frame, box] = [this.element.getBoundingClientRect(), part.getBoundingClientRect()];
    const shift = (low, high) => (box[low] < frame[low] || box[high] > frame[high] ? (frame[low] + frame[high] - box[low] - box[high]) / 2 : 0);
    this.pan(shift("left", "right"), shift("top", "bottom"));
  }
}

// One stage: its passes, the picture of one of them, and the source.
class Workbench {
  constructor(stage) {
    const one = (selector) => stage.querySelector(selector);
    Object.assign(this, { stage, one, view: "program", canvas: new Canvas(one(".canvas")) });
    this.steps = all(stage, ".steps button");
    this.lines = all(stage, ".source div");
    this.steps.forEach((button, step) => button.addEventListener("click", () => this.show(step)));
    stage.addEventListener("click", (event) => this.click(event.target));
    one("input").addEventListener("input", () => this.search(true));
    stage.addEventListener("keydown", (event) => this.key(event));
    this.show(this.steps.length - 1);
    this.scrollTo(one(".source [data-op]"), 0);
  }

  click(target) {
    const { move, view, zoom, op, ops } = target.closest("button, [data-op], [data-ops]")?.dataset ?? {};
    if (move) this.show(this.step + Number(move));
    if (view) this.show(this.step, view);
    if (zoom) this.canvas.zoom(Number(zoom));
    if (target.matches(".fit")) this.canvas.fit(true);
    if (ops && this.canvas.dragged < 5) this.pick(ops.split(" "), true);
    if (!op) return;
    if (this.step < this.steps.length - 1 || this.view !== "program") this.show(this.steps.length - 1, "program");
    this.pick([op], target.matches(".link"));
    if (target.matches(".link")) this.one(".workbench").scrollIntoView();
  }

  key(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!event.target.matches("input")) move && this.show(this.step + move);
    else if (event.key === "Enter") this.visit(this.hit + (event.shiftKey ? -1 : 1));
  }

  // A pass that left a view as it was has no picture of its own.
  picture(step) {
    return this.one(`template[data-step="${step}"][data-view="${this.view}"]`)?.content.firstChild ?? this.picture(step - 1);
  }

  show(step, view = this.view) {
    Object.assign(this, { view, step: Math.max(0, Math.min(step, this.steps.length - 1)) });
    const svg = this.picture(this.step).cloneNode(true);
    for (const part of all(svg, "[id]")) {
      const ops = part.id.match(/op((_\d+)+)$/)?.[1];
      if (ops) part.dataset.ops = ops.slice(1).replaceAll("_", " ");
      part.removeAttribute("id");
    }
    this.one(".workbench").classList.toggle("wide", view !== "program");
    this.canvas.show(svg);
    this.steps.forEach((button, number) => button.setAttribute("aria-current", number === this.step));
    all(this.stage, ".views button").forEach((button) => button.setAttribute("aria-current", button.dataset.view === view));
    this.one('[data-move="-1"]').disabled = this.step === 0;
    this.one('[data-move="1"]').disabled = this.step === this.steps.length - 1;
    this.one(".about").textContent = this.steps[this.step].dataset.about;
    this.lines.forEach((line) => line.classList.remove("picked"));
    this.search(false);
  }

  pick(ops, scrolls) {
    const rows = all(this.canvas.svg, "[data-ops]").filter((row) => row.dataset.ops.split(" ").some((op) => ops.includes(op)));
    const lines = this.lines.filter((line) => ops.includes(line.dataset.op));
    all(this.stage, ".picked").forEach((part) => part.classList.remove("picked"));
    [...rows, ...lines].forEach((part) => part.classList.add("picked"));
    if (rows.length) this.canvas.reveal(rows[0]);
    if (scrolls) this.scrollTo(lines.find((line) => line.dataset.op === ops[0]) ?? lines[0]);
  }

  scrollTo(line, share = 1 / 3) {
    if (line) line.parentNode.scrollTop = line.offsetTop - line.parentNode.clientHeight * share;
  }

  // Labels, tooltips and source lines; and each pass says how many its picture has.
  search(visits) {
    const query = this.one("input").value.trim().toLowerCase();
    const has = (part) => query && `${part.textContent} ${part.getAttribute("xlink:title") ?? ""}`.toLowerCase().includes(query);
    const within = (svg) => (query ? all(svg, "a, text:not(a text)").filter(has) : []);
    all(this.stage, ".hit").forEach((part) => part.classList.remove("hit"));
    this.hits = [...within(this.canvas.svg), ...(this.view === "program" ? this.lines.filter(has) : [])];
    this.hits.forEach((part) => part.classList.add("hit"));
    this.steps.forEach((button, step) => (button.lastChild.textContent = within(this.picture(step)).length || ""));
    this.hit = -1;
    this.one("output").value = query ? `${this.hits.length} found` : "";
    if (visits) this.visit(0);
  }

  visit(number) {
    if (!this.hits.length) return;
    const part = this.hits[(this.hit = (number + this.hits.length) % this.hits.length)];
    if (part instanceof SVGElement) this.canvas.reveal(part);
    else this.scrollTo(part);
    this.one("output").value = `${this.hit + 1} of ${this.hits.length}`;
  }
}

all(document, ".stage").forEach((stage) => new Workbench(stage));
