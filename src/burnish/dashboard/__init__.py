"""Pages for a browser, which `burnish ui` and the team server both serve."""
