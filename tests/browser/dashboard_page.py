"""Steps that a user takes on the dashboard."""

from tools.manager_server import TOKEN


def click(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def sign_in(page, url, token=TOKEN):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    click(page, "Sign in")
