# `make docs` copies this folder beside the README, docs and nbs, and renders that copy.
project:
  type: website
  render: [index.md, "docs/*.md", "nbs/**/*.ipynb"]

execute:
  enabled: false

website:
  title: eara_nb
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - { text: Start here, href: index.md }
      - { text: The map, href: nbs/index.ipynb }
      - { section: 1. EARA, contents: "nbs/1_eara/*" }
      - { section: 2. Prompts and paraphrases, contents: "nbs/2_prompts/*" }
      - { section: 3. Our models, contents: "nbs/3_models/*" }
      - { section: 4. Meaning, contents: "nbs/4_meaning/*" }
      - { section: 5. Results, contents: "nbs/5_results/*" }
      - section: Reference
        contents:
          - { section: Data, contents: "nbs/reference/data/*" }
          - { section: Words, contents: "nbs/reference/words/*" }
          - { section: Engine, contents: "nbs/reference/engine/*" }
          - { section: Store, contents: "nbs/reference/store/*" }
          - { section: Study, contents: "nbs/reference/study/*" }
          - { section: Tools, contents: "nbs/reference/tools/*" }
      - { section: The manual, contents: "docs/*.md" }

format:
  html:
    # Read the pages as GitHub does, so that one set of anchors serves both.
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-implicit_figures-subscript-superscript
    # Unlike MathJax, MathML needs nothing from another server.
    html-math-method: mathml
    css: site.css
    filters: [links.lua]
    toc: true
    toc-expand: 2
    tbl-colwidths: false
    grid: { sidebar-width: 280px, body-width: 1050px, margin-width: 200px }
