"use strict";
const chart = document.getElementById("chart");
if (chart) {
  const captions = chart.parentElement.querySelector("figcaption").children;
  const pictures = [...chart.querySelectorAll("svg")];
  const length = (picture) => picture.viewBox.baseVal.width;
  const current = () => Number(chart.getAttribute("aria-valuenow"));
  const show = (wanted) => {
    const moment = Math.min(Math.max(wanted, 0), captions.length - 1);
    captions[current()].hidden = true;
    captions[moment].hidden = false;
    let place = moment;
    for (const picture of pictures) {
      for (const end of ["x1", "x2"]) picture.querySelector("line").setAttribute(end, place + 0.5);
      place -= length(picture);
    }
    chart.setAttribute("aria-valuenow", moment);
    chart.setAttribute("aria-valuetext", captions[moment].children[1].textContent);
  };
  const point = (event) => {
    let passed = 0;
    for (const picture of pictures) {
      const box = picture.getBoundingClientRect();
      passed += Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1) * length(picture);
    }
    show(Math.floor(passed));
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
