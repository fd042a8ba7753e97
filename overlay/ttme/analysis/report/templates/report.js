// Open the element that the address names, and every section that contains it.
function revealElement(id) {
  const target = document.getElementById(id);
  for (let element = target; element; element = element.parentElement) {
    if (element instanceof HTMLDetailsElement) element.open = true;
  }
  target?.scrollIntoView();
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button.copy");
  if (button) {
    getSelection().selectAllChildren(button.nextElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  const link = event.target.closest('a[href^="#"]');
  if (link) revealElement(link.hash.slice(1));
});
addEventListener("hashchange", () => revealElement(location.hash.slice(1)));
revealElement(location.hash.slice(1));
