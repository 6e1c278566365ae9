"""Takes logins and queries out of the URLs that we print or record, since they hold passwords and signed tokens."""

import re

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,30}:/+")  # `Path` turns "s3://" into "s3:/", so one slash is enough
_QUERY = re.compile(r"[?#]")
_WORD = re.compile(r"\S+")
_LOGIN_WITHOUT_SCHEME = re.compile(r"[^:'\"(]+:.*@")  # "user:password@", without a quote or bracket before it


def public_url(location: str) -> str:
    """Return a URL without its login, query and fragment. A local path stays as it is."""
    scheme = _SCHEME.search(location)
    if scheme is None:
        return location
    # A password may hold any character, so the login reaches to the last `@`.
    login, _, address = location[scheme.end() :].rpartition("@")
    if _QUERY.search(login):  # that `@` may be in the query, so no part is known to be safe
        address = ""
    return location[: scheme.end()] + _QUERY.split(address)[0]


def with_public_urls(text: str) -> str:
    """Return a message without the logins and queries of its URLs, also where they lack a scheme."""
    return _WORD.sub(lambda word: _public_word(word[0]), text)


def _public_word(word: str) -> str:
    if _SCHEME.search(word):
        return public_url(word)
    path, _, query = word.partition("?")
    if "=" in query:
        word = path
    return _LOGIN_WITHOUT_SCHEME.sub("", word) if "@" in word else word
