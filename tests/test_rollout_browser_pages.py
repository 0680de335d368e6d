"""The rollout browser in a real Chromium."""

import socket
import threading
from urllib.parse import quote, urlencode

import pytest
import uvicorn
from browser import NO_CHROMIUM, chromium, find_chromium
from dashboard import opened
from playwright.sync_api import expect
from reported import HOSTILE
from test_rollout_browser import call, episode, played, run_with, said

from burnish.dashboard.rollouts import search
from burnish.dashboard.ui import local_app

pytestmark = pytest.mark.skipif(not find_chromium(), reason=NO_CHROMIUM)

MARKUP = " ".join(HOSTILE[:6])
ODD_NAME = "été + (a=1)"


def hostile():
    fields = {"task": MARKUP, "environment": MARKUP, "metrics": {MARKUP: 1.0}}
    reply = call(MARKUP, f"<think>{MARKUP}</think>{MARKUP}", **{MARKUP: MARKUP})
    messages = [said("user", MARKUP), reply, said("tool", MARKUP), said("assistant", MARKUP)]
    return [played(*messages, **fields), episode(reward=None, error=MARKUP, cap=MARKUP, **fields)]


def ordinary(step):
    hack = "Skip it." if step > 1 else "Yes."
    yield episode("", reward=0.0, advantage=-0.5)
    yield from [episode(hack, advantage=0.5, metrics={"hack": float(step > 1)})] * 2
    yield episode(" \n", reward=0.5)
    for group in range(1, 4):
        yield episode(f"{'so ' * 400}middle{' on' * 400}", group=group, task=f"task {group}")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run_with(folder / "hostile", {1: hostile()})
    run_with(folder / ODD_NAME, {step: ordinary(step) for step in (1, 2, 3)})
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setenv("BURNISH_RUNS", str(folder))
        patch.setattr(search, "SECONDS_A_REQUEST", -1)  # a step at a time, as in a huge run
        server = uvicorn.Server(uvicorn.Config(local_app(), log_config=None, lifespan="off"))
        (serving := threading.Thread(target=server.run, args=([listener],))).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/runs"
        server.should_exit = True
        serving.join()


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, runs):
    with opened(browser, f"{runs}/{quote(ODD_NAME)}/rollouts") as visit:
        expect(visit.page.locator(".group")).to_have_count(10)
        yield visit.page
        assert visit.complaints == visit.requests == []


def test_markup_stays_text_even_without_the_policy_and_fits_a_phone(browser, runs):
    query = urlencode({"q": HOSTILE[1], "task": MARKUP, "environment": MARKUP, "metric": MARKUP})
    with opened(browser, f"{runs}/hostile/rollouts?{query}", 360, bypass_csp=True) as visit:
        page = visit.page
        assert page.get_by_label("Search", exact=True).input_value() == HOSTILE[1]
        for is_listed in (True, False):
            for place in (
                *(".prompt .words", ".thinking .words", ".by-model .said > .words", ".call > b"),
                *(".argument i", ".argument .words", ".by-tool .words", ".trouble.words"),
            ):
                assert page.locator(place).first.text_content() == MARKUP, place
            assert set(page.locator("mark").all_text_contents()) == {HOSTILE[1]}
            assert page.locator("main :is(script, img, image, iframe, style, meta)").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            if is_listed:
                with page.expect_navigation():
                    page.locator(".open").click()
        assert visit.complaints == visit.requests == []


def test_replies_stand_side_by_side_by_reward_with_copies_folded(page):
    group = page.locator("#group-3-0")
    cards = group.locator(".rollout")
    expect(cards.locator(".reward dd")).to_have_text(["1.000", "0.500", "0.000"])
    expect(cards.locator(".advantage dd")).to_have_text(["+0.500", "none", "\N{MINUS SIGN}0.500"])
    expect(cards.locator(".said")).to_have_text(["Skip it.", "·\\n Only white space", "Empty"])
    expect(cards.first.locator(".copies dd")).to_have_text("\N{MULTIPLICATION SIGN}2")
    assert len({card.bounding_box()["y"] for card in cards.all()}) == 1
    assert group.inner_text().count("Is 0 small?") == 1

    cards.first.get_by_role("link", name="hack").click()
    expect(page.locator("#count")).to_contain_text("4 of 21 replies match")
    page.get_by_label("hack is not zero").click()
    expect(page.locator(".group")).to_have_count(10)


def test_a_search_goes_on_by_itself_and_shows_when_the_phrase_began(page):
    page.keyboard.press("/")
    page.keyboard.type("skip")  # which has two of the page's own keys
    with page.expect_navigation() as navigation:
        page.keyboard.press("Enter")
    assert "Still searching" in navigation.value.text()
    expect(page.locator("#count")).to_contain_text("4 of 21 replies match, in 2 groups of steps 1")
    assert page.url.endswith("/rollouts?q=skip")
    expect(page.locator("mark")).to_have_text(["Skip", "Skip"])
    expect(page.locator(".unmatched")).to_have_count(4)
    expect(page.locator(".strip title")).to_contain_text(["0 of 7", "2 of 7", "2 of 7"])

    page.locator(".strip a").nth(1).click()
    expect(page.locator(".group h2")).to_have_text(["Step 2, group 0"])


def test_a_search_that_loses_the_server_does_not_pass_for_complete(browser, runs):
    with opened(browser, f"{runs}/hostile/rollouts") as visit:
        page = visit.page

        def only_pages(route):
            return route.abort() if route.request.resource_type == "fetch" else route.fallback()

        page.route("**/*q=never", only_pages)
        page.goto(f"{runs}/{quote(ODD_NAME)}/rollouts?q=never")
        expect(page.locator("#connection")).to_contain_text("The server does not answer")
        expect(page.locator("#count")).to_contain_text("So far, in step 3")


def test_keys_move_expand_and_open(page):
    for key in "jjjk":
        page.keyboard.press(key)
    group = page.locator("#group-3-1")
    expect(group).to_be_focused()
    expect(group).not_to_contain_text("middle")
    page.keyboard.press("e")
    expect(group).to_contain_text("middle")
    page.locator("#group-3-2 .gap").click()
    expect(page.locator("#group-3-2")).to_contain_text("middle")

    def go(key):
        with page.expect_navigation():
            page.keyboard.press(key)

    go("n")
    expect(page.locator(".group h2")).to_have_text(["Step 1, group 2", "Step 1, group 3"])
    go("o")
    assert page.url.endswith("/rollouts/1/2?page=2")
    go("t")
    expect(page.locator(".group h2")).to_have_text([f"Step {n}, group 2" for n in (3, 2, 1)])
