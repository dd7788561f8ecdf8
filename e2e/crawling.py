"""Finds the pages that a role can reach, and the forms on them."""

import re
from urllib.parse import parse_qs, urlsplit

# Every form that exists, by its view, with its fields. Anything else is a control to review.
KNOWN_FORMS = {
    "auth.logout": "",
    "auth.sign_in": "email password",
    "auth.send_reset": "email",
    "account.enable_two_step": "code current",
    "account.change_password": "current password",
    "topups.start": "amount attempt method promotion_code save_card",
    "topups.enable_auto": "monthly_cap refill threshold",
    "topups.disable_auto": "",
    "topups.remove_card": "",
    "topups.manage_plan": "",
    "topups.set_address": "city country line1 postal_code state",
    "limits.set_budget": "cap period user",
    "limits.remove_budget": "period user",
    "limits.set_alerts": "email low_balance",
    "team.invite": "email role",
    "team.withdraw": "email",
    "team.change": "role",
    "team.create_key": "name",
    "team.revoke_key": "",
    "admin.create_tenant": "billing email id name rate_card timezone",
    "admin.change_tenant": "billing email name rate_card",
    "admin.suspend": "suspended",
    "admin.create_key": "name scope tenant",
    "admin.revoke_key": "",
    "admin.add_same_as": "alias alias_provider effective_from same_as_model same_as_provider",
    "admin.add_price": "cache_read cache_write effective_from flat input model output provider",
    "admin.add_meter": "effective_from event_type unit_price",
    "admin.withdraw_price": "",
    "admin.invite": "email role",
    "admin.withdraw": "email",
    "admin.change": "role",
    "admin.require_sso": "",
    "admin.allow_passwords": "",
    "admin.add_endpoint": "url",
    "admin.remove_endpoint": "",
    "admin.test_endpoint": "",
    "admin.resend": "",
    "admin.change_look": "colour logo name",
}
NOT_PAGES = re.compile(r"\.(csv|pdf|json)$|/(receipt|pay)$|^/(invitation|reset)/")
READ_PAGE = """() => ({
  links: [...document.querySelectorAll('a[href]')].map(a => new URL(a.getAttribute('href'), location).href),
  forms: [...document.forms].filter(f => f.getAttribute('method') === 'post').map(f => [
    new URL(f.getAttribute('action'), location).pathname,
    [...new Set([...f.elements].map(e => e.name)
      .filter(n => n && !/^(csrf_token|form_id|was[.].*)$/.test(n)))].sort().join(' ')]),
  loose: [...document.querySelectorAll('button, input, select, textarea, [contenteditable]')]
    .filter(e => !e.form && !e.matches('.menu-button, .copy')).length,
})"""


def crawl(page, app, tenant):
    """Opens one page of each kind, in this tenant or in none. A kind is a view and, since filters
    combine without end, one name or breakdown in its query that no earlier page had."""
    adapter, origin = app.url_map.bind("localhost"), page.evaluate("location.origin")
    waiting, seen = [f"{origin}/"], set()
    while waiting:
        url = urlsplit(waiting.pop())
        if f"{url.scheme}://{url.netloc}" != origin or NOT_PAGES.search(url.path):
            continue
        endpoint, values = adapter.match(url.path)
        ids = [value for name, value in values.items() if name.endswith("_id")]
        query = parse_qs(url.query)
        kinds = {(endpoint, name, *ids) for name in ("", *query, *query.get("by", ()))}
        if kinds - seen and values.get("tenant", tenant.id) == tenant.id:
            seen |= kinds
            assert page.goto(url.geturl()).status == 200, url
            found = page.evaluate(READ_PAGE)
            waiting += found["links"]
            yield endpoint, found
