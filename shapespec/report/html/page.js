"use strict";
const chart = document.getElementById("chart");
if (chart) {
  const captions = chart.parentElement.querySelector("figcaption").children;
  const cursor = chart.querySelector("line");
  const current = () => Number(chart.getAttribute("aria-valuenow"));
  const show = (wanted) => {
    const moment = Math.min(Math.max(wanted, 0), captions.length - 1);
    captions[current()].hidden = true;
    captions[moment].hidden = false;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, moment + 0.5);
    chart.setAttribute("aria-valuenow", moment);
    chart.setAttribute("aria-valuetext", captions[moment].children[1].textContent);
  };
  const point = (event) => {
    const box = chart.getBoundingClientRect();
    show(Math.floor(((event.clientX - box.left) / box.width) * captions.length));
  };
  const moves = {
    ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity,
  };
  chart.addEventListener("pointermove", point);
  chart.addEventListener("pointerdown", point);
  chart.addEventListener("keydown", (event) => {
    if (event.key in moves) {
      event.preventDefault();
      show(current() + moves[event.key]);
    }
  });
  show(current());
}
