"""The rollout browser.

`episodes` reads the step files, and `search` finds the groups that `filters` ask for. `groups`,
`transcript`, `marking`, `gold` and `strip` say what a page shows of them.
"""
