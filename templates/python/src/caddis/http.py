"""Requests to the origins that the pipeline is allowed. Redirects are returned, not followed."""

import re

from . import _host
from ._codec import Data, to_bytes, to_json
from ._failure import Retry
from ._headers import HeadersLike, find_header, to_headers
from ._host import HostError, Request
from ._response import OUTAGE_STATUSES, Outage, Response, StatusError, status_failure

__all__ = ["Outage", "Request", "Response", "StatusError", "get", "post", "request"]

_AUTHORITY_END = re.compile("[/?#]")


def get(url: str, *, headers: HeadersLike = (), bearer: str | None = None) -> Response:
    """A GET `request`."""
    return request("GET", url, headers=headers, bearer=bearer)


def post(
    url: str,
    *,
    body: Data = b"",
    json: object = None,
    headers: HeadersLike = (),
    bearer: str | None = None,
) -> Response:
    """A POST `request`."""
    return request("POST", url, body=body, json=json, headers=headers, bearer=bearer)


def request(
    method: str,
    url: str,
    *,
    body: Data = b"",
    json: object = None,
    headers: HeadersLike = (),
    bearer: str | None = None,
) -> Response:
    """Sends a request. `json` replaces `body`, and sets `Content-Type` unless there is one.

    No answer and the statuses 429, 502, 503 and 504 raise `Outage`, honouring `Retry-After`.
    Every other status is returned: see `Response.raise_for_status`.
    """
    sent = to_headers(headers)
    if bearer is not None:
        sent.append(("Authorization", f"Bearer {bearer}"))
    if json is not None:
        body = to_json(json)
        if find_header(sent, "Content-Type") is None:
            sent.append(("Content-Type", "application/json"))
    try:
        status, received, content = _host.current().send(Request(method, url, sent, to_bytes(body)))
    except HostError as error:
        failure = Outage if error.kind == "unavailable" else Retry
        raise failure(f"{_describe(method, url)}: {error}", code=f"http-{error.kind}") from None
    response = Response(status, content, headers=received)
    if status in OUTAGE_STATUSES:
        raise status_failure(response, _describe(method, url))
    return response


def _describe(method: str, url: str) -> str:
    """Names only the host, since any other part of a URL may hold a token."""
    authority = _AUTHORITY_END.split(url.split("://", 1)[-1])[0]
    return f"{method} to {authority.rpartition('@')[2]}"
