# `make docs` copies this folder beside the README, docs and nbs, and renders that copy.
project:
  type: website
  render: [index.md, "docs/*.md", "nbs/*.ipynb"]

execute:
  enabled: false

website:
  title: eara_nb
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    # Without the **, Quarto puts each chapter under a heading named after the folder.
    contents:
      - { text: Start here, href: index.md }
      - { section: The manual, contents: "docs/*.md" }
      - { section: 0. Data, contents: "nbs/**/0*.ipynb" }
      - { section: 1. The encoder, contents: "nbs/**/1*.ipynb" }
      - { section: 2. Entities, contents: "nbs/**/2*.ipynb" }
      - { section: 3. Retrieval, contents: "nbs/**/3*.ipynb" }
      - { section: 4. Paraphrases, contents: "nbs/**/4*.ipynb" }
      - { section: 5. The models, contents: "nbs/**/5*.ipynb" }
      - { section: 6. Studies, contents: "nbs/**/6*.ipynb" }
      - { section: 7. Tools, contents: "nbs/**/7*.ipynb" }
      - { section: 8. Results, contents: "nbs/**/8*.ipynb" }
      - { section: 9. Benchmarks and Colab, contents: "nbs/**/9*.ipynb" }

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
