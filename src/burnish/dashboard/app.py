"""Adds the dashboard's pages to an application."""

from fastapi import FastAPI
from starlette.responses import HTMLResponse

from burnish.dashboard import assets
from burnish.dashboard.pages import chat, checkpoints, compare, held_out, log, overview, runs
from burnish.dashboard.rollouts import routes as rollouts
from burnish.dashboard.site import Site


def add_dashboard(app: FastAPI, site: Site) -> None:
    app.state.dashboard_site = site
    for module in (assets, runs, compare, overview, held_out, chat, checkpoints, log, rollouts):
        app.include_router(module.router, tags=["dashboard"], default_response_class=HTMLResponse)
