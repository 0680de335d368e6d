"""Adds the dashboard's pages to an application."""

from fastapi import FastAPI

from burnish.dashboard import assets
from burnish.dashboard.site import Site


def add_dashboard(app: FastAPI, site: Site) -> None:
    app.include_router(assets.router, tags=["dashboard"])
