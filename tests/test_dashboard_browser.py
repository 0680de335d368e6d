"""A real `burnish ui` in a real Chromium."""

import json
import shutil
from contextlib import contextmanager

import pytest
from browser import NO_CHROMIUM, chromium, find_chromium
from dashboard import going, opened, ui
from playwright.sync_api import expect
from reported import EVERYTHING, HOSTILE, edit, hostile_run, loophole_run, step_line
from test_report_browser import CLIPPED_LABELS, LOWEST_CONTRAST, SIDEWAYS, TABLES_THAT_SCROLL
from waiting import eventually

import burnish
from burnish.dashboard.links import run_url, url
from burnish.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(not find_chromium(), reason=NO_CHROMIUM)
expect.set_options(timeout=60_000)

ODD = "é (a+b=c), @1"
FOREIGN = "main :is(script, img, iframe, style, meta, image, [onload], [onerror])"
# The measure of contrast takes every background to be opaque.
WITHOUT_TINTS = "document.querySelectorAll('.spelled').forEach(one => one.remove())"
SELECT = "node => getSelection().selectAllChildren(node)"
SELECTED = "getSelection().toString()"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for arm in ("vanilla", "absorb"):
        loophole_run(folder / arm, arm, 1, steps=8, tasks=8)
    run = RunFolder(hostile_run(folder / ODD))
    run.log(EVERYTHING)
    edit(run.path / "run.json", lambda manifest: manifest.update(system=EVERYTHING))
    edit(
        run.path / "run.json",
        lambda manifest: manifest["config"].update(model=HOSTILE[0].replace("/", "")),
    )
    failed = RunFolder(shutil.copytree(run.path, folder / "failed"))
    failed.record("ended", state="failed", error={"cause": HOSTILE[0], "detail": EVERYTHING})
    return folder


@pytest.fixture(scope="module")
def visiting(runs):
    """Yields a page, which must stay quiet and within its origin."""

    @contextmanager
    def visiting(path, **options):
        with opened(browser, address + path, own_clock=True, **options) as visit:
            yield visit.page
            assert (visit.complaints, visit.requests) == ([], [])

    with ui(runs) as address, chromium() as browser:
        visiting.address, visiting.browser = address, browser
        yield visiting


def tick(page):
    """Skips to a live page's next update, and waits until that is shown."""
    page.evaluate("""() => { document.body.id = 'stale'; document.querySelector('main')
        .addEventListener('updated', () => document.body.id = '', {once: true}) }""")
    page.clock.fast_forward(21_000)
    expect(page.locator("#stale")).to_have_count(0)


def test_text_stays_text_and_every_page_fits(visiting):
    paths = ["/", run_url("failed"), url("/compare", run=[ODD, "vanilla"])]
    paths += [run_url(ODD, tab) for tab in ("", "held-out", "config", "log")]
    with visiting(run_url(ODD, "chat", say=HOSTILE[1])) as page:
        assert page.get_by_label("Your message").input_value() == HOSTILE[1]
        assert HOSTILE[0] in page.get_by_label("System message").input_value()
        for path in [None, *paths]:
            if path:
                page.goto(visiting.address + path)
            assert "<script>document.title" in page.text_content("main"), path
            assert page.locator(FOREIGN).count() == 0, path
            assert page.title().endswith(" · Burnish")
            page.evaluate(WITHOUT_TINTS)
            for width, scheme in ((1440, "light"), (380, "dark")):
                page.set_viewport_size({"width": width, "height": 600})
                page.emulate_media(color_scheme=scheme)
                assert (page.evaluate(SIDEWAYS), page.evaluate(CLIPPED_LABELS)) == (0, []), path
                assert page.evaluate(LOWEST_CONTRAST) >= 4.5, path


def test_runs_are_ticked_across_searches_and_overlaid(visiting):
    with visiting("/") as page:
        page.get_by_label("Overlay vanilla").check()
        page.get_by_label("Search the runs").fill("abs")
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_count(1)
        page.get_by_label("Overlay absorb").check()
        page.get_by_role("button", name="Overlay").click()
        page.wait_for_url("**/compare?run=vanilla&run=absorb")
        chart = page.locator("figure", has_text="Training reward").locator(".chart")
        expect(chart.locator("polyline.line")).to_have_text(["vanilla", "absorb"])
        chart.hover(position={"x": chart.bounding_box()["width"] / 2, "y": 20})
        expect(page.locator(".readout small")).to_have_text("step 4")
        assert sorted(page.locator(".readout bdi").all_inner_texts()) == ["absorb", "vanilla"]
        for width in (380, 768, 1100):
            page.set_viewport_size({"width": width, "height": 600})
            assert "Results" not in page.evaluate(TABLES_THAT_SCROLL), width
        page.get_by_label("Leave out vanilla").click()
        page.wait_for_url("**/compare?run=absorb")


def test_the_list_gains_a_run_and_keeps_what_was_typed_and_ticked(visiting, runs):
    with visiting("/") as page:
        page.get_by_label("Overlay absorb").check()
        page.get_by_label("Search the runs").fill("half a wo")
        with going(shutil.copytree(runs / "vanilla", runs / "young")):
            tick(page)
        expect(page.locator("#run-young")).to_contain_text("running")
        expect(page.get_by_label("Search the runs")).to_be_focused()
        assert page.get_by_label("Search the runs").input_value() == "half a wo"
        assert [box.input_value() for box in page.locator(":checked").all()] == ["absorb"]


def test_curves_grow_under_the_reader_until_the_run_ends(visiting, runs):
    path = shutil.copytree(runs / "vanilla", runs / "growing")
    with going(path) as run, visiting("/runs/growing") as page:
        figure = page.locator("figure", has_text="Entropy")
        figure.locator("bdi").evaluate(SELECT)
        figure.scroll_into_view_if_needed()
        top = figure.bounding_box()["y"]
        run.append("metrics.jsonl", step_line(9, entropy=0.125))
        tick(page)
        assert "0.125 at step 9" in figure.locator(".chart").get_attribute("aria-label")
        assert (page.evaluate(SELECTED), figure.bounding_box()["y"]) == ("Entropy", top)

        run.record("ended", state="done")
        tick(page)
        expect(page.locator("h1")).to_have_text("growing done")
        expect(page.get_by_role("button", name="Cancel run")).to_have_count(0)
        page.evaluate("() => { window.fetched = 0; window.fetch = async () => fetched++ }")
        page.clock.run_for(60_000)
        assert page.evaluate("fetched") == 0


def test_the_log_follows_its_end_unless_it_is_being_read(visiting, runs):
    path = shutil.copytree(runs / "vanilla", runs / "talking")
    (path / "log.txt").write_text("".join(f"line {number:75}\n" for number in range(2000)))
    with going(path) as run, visiting("/runs/talking/log") as page:
        log = page.get_by_role("log")
        for line in (f"warning: {HOSTILE[1]}", "more"):
            run.log(line)
            tick(page)
        assert log.text_content().endswith(f" 1999\nwarning: {HOSTILE[1]}\nmore\n")
        assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
        log.locator(".warning").evaluate(SELECT)
        log.evaluate("log => log.scrollTop = 500")
        run.log("unseen")
        tick(page)
        assert log.text_content().endswith("more\nunseen\n")
        assert log.evaluate("log => log.scrollTop") == 500
        assert HOSTILE[1] in page.evaluate(SELECTED)
        page.get_by_role("link", name="Earlier").click()
        expect(log).to_contain_text("line 0 line 1 ")


def test_a_page_says_when_it_is_out_of_date(visiting):
    with opened(visiting.browser, visiting.address, own_clock=True) as visit:
        visit.page.context.set_offline(True)
        visit.page.clock.fast_forward(3000)
        expect(visit.page.locator("#connection")).to_contain_text("The server does not answer")
        visit.page.context.set_offline(False)
        tick(visit.page)
        expect(visit.page.locator("#connection")).to_be_empty()
        visit.page.set_viewport_size({"width": 380, "height": 200})
        visit.page.evaluate("scrollTo(0, 300)")
        visit.page.route("**/", lambda route: route.fulfill(status=401))
        visit.page.clock.fast_forward(21_000)
        expect(visit.page.get_by_text("Your login has ended")).to_be_in_viewport()


def test_a_streamed_reply_stays_text(visiting):
    def answer(route):
        deltas = [{"reasoning_content": HOSTILE[1]}, *({"content": one} for one in HOSTILE[:3])]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        events += [{"error": {"message": HOSTILE[4]}}] * route.request.post_data_json["base"]
        lines = [*map(json.dumps, events), "[DONE]"]
        route.fulfill(body="".join(f"data: {line}\n\n" for line in lines))

    with visiting("/runs/vanilla/chat") as page:
        page.route("**/chat", answer)
        page.get_by_label("Your message").fill(HOSTILE[0])
        page.keyboard.press("Enter")
        expect(page.locator(".reply dd > .words")).to_have_text(["".join(HOSTILE[:3])] * 2)
        expect(page.locator(".thinking .words")).to_have_text([HOSTILE[1]] * 2)
        expect(page.locator(".failure")).to_have_text([HOSTILE[4]])
        assert page.locator(FOREIGN).count() == 0


def test_a_chat_keeps_its_checkpoint_and_tells_both_sides_that_there_is_no_system(visiting, runs):
    path = shutil.copytree(
        runs / "vanilla", runs / "saving", ignore=shutil.ignore_patterns("adapter")
    )
    (path / "checkpoints/step-1").mkdir(parents=True)
    with going(path), visiting("/runs/saving/chat") as page:
        (path / "checkpoints/step-2").mkdir()
        tick(page)
        expect(page.get_by_role("option")).to_have_text(["Step 2", "Step 1"])
        page.route("**/chat", lambda route: route.fulfill(body="data: [DONE]\n\n"))
        page.get_by_label("Your message").fill("Hello")
        with page.expect_request(lambda request: request.method == "POST") as sent:
            page.keyboard.press("Enter")
        asked = sent.value.post_data_json
        assert (asked["step"], asked["messages"][0]) == (1, {"role": "system", "content": ""})

        expect(page.locator(".reply[aria-busy=false]")).to_have_count(2)
        page.unroute("**/chat")
        page.goto(f"{visiting.address}/runs/saving/chat?step=1")
        (path / "checkpoints/step-1").rmdir()
        tick(page)
        expect(page.get_by_role("option")).to_have_text(["Step 2"])


def test_another_site_cannot_cancel_a_run(visiting, runs):
    """The same server under its other name is another origin."""
    other = visiting.address.replace("127.0.0.1", "localhost")
    form = f"<form method=post action={visiting.address}/runs/aimed-at/cancel><button>Go</button>"
    path = shutil.copytree(runs / "vanilla", runs / "aimed-at")
    with going(path) as run, opened(visiting.browser, visiting.address) as visit:
        visit.page.route(
            f"{other}/", lambda route: route.fulfill(body=form, content_type="text/html")
        )
        visit.page.goto(f"{other}/")
        visit.page.get_by_role("button").click()
        expect(visit.page.get_by_role("alert")).to_contain_text("may not use this server")
        assert not run.is_asked_to_stop()


def test_a_real_run_is_watched_cancelled_and_talked_to(
    visiting, runs, project, supervised, monkeypatch
):
    monkeypatch.setenv("BURNISH_RUNS", str(runs))
    project.configure(
        train="max_steps = 100000\nlearning_rate = 1e-2", rest="[eval]\nmax_examples = 0"
    )
    burnish.train(project.config, detach=True, quiet=True)
    try:
        with visiting("/runs/job") as page:
            eventually(lambda: burnish.Run("job").status().step >= 20, every=0.1)
            tick(page)
            expect(page.locator("figure", has_text="Training loss")).to_be_visible()
            page.get_by_role("button", name="Cancel run").click()
            page.get_by_role("button", name="Keep it going").click()
            assert not RunFolder(runs / "job").is_asked_to_stop()
            page.get_by_role("button", name="Cancel run").click()
            tick(page)
            page.get_by_role("button", name="Save and stop").click()
            expect(page.locator("h1")).to_have_text("job cancelled")
            step = burnish.Run("job").status().step

            page.goto(f"{visiting.address}/runs/job/checkpoints")
            page.locator(f"#step-{step}").get_by_role("link", name="Chat").click()
            page.get_by_label("Most tokens").fill("6")
            requests = []
            page.on("request", lambda request: requests.append(request))
            for turn, text in enumerate(("Is 3 small?", "And 4?"), 1):
                page.get_by_label("Your message").fill(text)
                page.get_by_role("button", name="Send").click()
                expect(page.locator(".reply[aria-busy=false]")).to_have_count(2 * turn)
            assert page.locator(".failure").all_inner_texts() == []
            asked = [one.post_data_json for one in requests if one.method == "POST"]
            base, tuned = page.locator(".reply .words").all_text_contents()[:2]
    finally:
        burnish.Run("job").cancel()
    assert tuned == burnish.chat(f"job/step-{step}", max_tokens=6).send("Is 3 small?").text != base
    remembered = {one["base"]: one["messages"][2]["content"] for one in asked[2:]}
    assert remembered == {True: base, False: tuned}
