-- Two things that GitHub can link to have other names on the site: the README, and the folder of notebooks.
function Link(link)
  local up, path, anchor = link.target:match("^([./]*)([^#]*)(.*)$")
  if path == "README.md" then
    link.target = up .. "index.md" .. anchor
  elseif path == "nbs" or path == "nbs/" then
    local notebooks = pandoc.system.list_directory(quarto.project.directory .. "/nbs")
    table.sort(notebooks)
    link.target = up .. "nbs/" .. notebooks[1]
  end
  return link
end
