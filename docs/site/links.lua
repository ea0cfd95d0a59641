-- The README has another name on the site.
function Link(link)
  link.target = link.target:gsub("^([./]*)README%.md", "%1index.md")
  return link
end
