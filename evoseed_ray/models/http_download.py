"""Makes one attempt to copy a URL into a file. `downloads.py` decides when to try, and how often."""

import base64
import re
import string
import time
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import quote, unquote
from urllib.request import HTTPCookieProcessor, OpenerDirector, Request, build_opener

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log
from evoseed_ray.core.redaction import hide_secrets

TIMEOUT_SECONDS = 60.0  # without a byte from the server
PROGRESS_SECONDS = 30.0
DRIVE = "https://drive.google.com/uc?id={}"
_DRIVE_FILE = re.compile(r"https://drive\.google\.com/(?:file/d/|\w+\?(?:.*&)?id=)([\w-]+)")


def escaped(url: str) -> str:
    """Writes spaces and non-ASCII characters as a browser would send them."""
    return quote(url, safe=string.punctuation)


def _request(url: str) -> Request:
    """Moves a user name and a password from the URL into a header, which a redirect does not pass on."""
    scheme, _, rest = url.partition("://")
    public = hide_secrets(url).partition("://")[2]
    if rest.startswith(public) or not scheme.startswith("http"):
        return Request(url)
    at = rest.index(f"@{public}")
    user, _, password = map(unquote, rest[:at].partition(":"))
    request = Request(f"{scheme}://{rest[at + 1 :]}")
    request.add_unredirected_header(
        "Authorization", f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
    )
    return request


def _open_drive(opener: OpenerDirector, file_id: str) -> HTTPResponse:
    """Drive answers for a large file with a form to confirm. gdown reads the form, but its requests have no timeout."""
    response: HTTPResponse = opener.open(DRIVE.format(file_id), timeout=TIMEOUT_SECONDS)
    if "Content-Disposition" in response.headers:
        return response
    from gdown.download import get_url_from_gdrive_confirmation
    from gdown.exceptions import FileURLRetrievalError

    with response:
        page = response.read(1 << 20).decode(errors="replace")
    try:
        return opener.open(get_url_from_gdrive_confirmation(page), timeout=TIMEOUT_SECONDS)
    except FileURLRetrievalError as error:
        raise EvoSeedError(f"Google Drive refused the file: {error}") from None


def copy_url(url: str, path: Path) -> None:
    url, opener = escaped(url), build_opener(HTTPCookieProcessor())
    drive = _DRIVE_FILE.match(url)
    response = _open_drive(opener, drive[1]) if drive else opener.open(_request(url), timeout=TIMEOUT_SECONDS)
    size, reported = int(response.headers.get("Content-Length") or 0), time.monotonic()
    with response, path.open("wb") as file:
        while chunk := response.read1(1 << 20):
            file.write(chunk)
            if time.monotonic() - reported > PROGRESS_SECONDS:
                reported, total = time.monotonic(), f" of {size / 1e6:,.1f}" if size else ""
                log.info(f"Downloaded {file.tell() / 1e6:,.1f}{total} MB of {url}")
        if file.tell() < size:
            raise OSError(f"the connection ended {size - file.tell()} bytes early")
