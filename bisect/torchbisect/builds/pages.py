"""Parses an index's page. Slow to import, so only code that has a fresh page imports it."""

import contextlib
import json
import re
import warnings
from datetime import datetime
from urllib.parse import unquote, urlsplit

from packaging.utils import parse_wheel_filename
from pypi_simple import (
    ACCEPT_JSON_PREFERRED,
    DistributionPackage,
    Link,
    ProjectPage,
    RepositoryPage,
    UnsupportedRepoVersionError,
)

from torchbisect.builds.files import File
from torchbisect.builds.urls import file_url
from torchbisect.builds.web import Response
from torchbisect.model.errors import InfraError

HEADERS = {"Accept": ACCEPT_JSON_PREFERRED}
_SAFE_NAME = re.compile(r"\w[\w.+!-]*\.whl", re.ASCII)  # it becomes a path and a line of a lock

# Beautiful Soup remarks on odd pages, which the messages here cover.
warnings.filterwarnings("ignore", module="bs4|pypi_simple")


def wheels(url: str, answer: Response, project: str) -> list[File]:
    try:
        if "json" in answer.content_type:
            packages = ProjectPage.from_json_data(json.loads(answer.body), answer.url).packages
        else:
            links = RepositoryPage.from_html(answer.body, answer.url).links
            packages = [_package(link, project) for link in links]
    except (ValueError, UnsupportedRepoVersionError):
        raise InfraError(f"{url} is not a package index's page") from None
    return [file for package in packages if (file := _wheel(package, project))]


def _package(link: Link, project: str) -> DistributionPackage:
    """The package that a link names, with its metadata flag and upload time.

    PyTorch's pages give those two in attributes that pypi_simple passes over.
    """
    package = DistributionPackage.from_link(link, project)
    if link.get_str_attrib("data-dist-info-metadata"):
        package.has_metadata = True
    with contextlib.suppress(ValueError):
        stamp = link.get_str_attrib("data-upload-time") or ""
        package.upload_time = datetime.fromisoformat(stamp[:10])
    return package


def folders(answer: Response) -> list[str]:
    try:
        links = RepositoryPage.from_html(answer.body, answer.url).links
        return [urlsplit(link.url).path.rstrip("/").rpartition("/")[2] for link in links]
    except (ValueError, UnsupportedRepoVersionError):
        return []


def _wheel(package: DistributionPackage, project: str) -> File | None:
    try:
        url = urlsplit(file_url(package.url))
        filename = unquote(url.path.rpartition("/")[2])
        filename = filename if filename.endswith(".whl") else package.filename
        name, version, _, _ = parse_wheel_filename(filename)
    except ValueError:
        return None
    if name != project or url.scheme not in ("http", "https") or not _SAFE_NAME.fullmatch(filename):
        return None
    digest = package.digests.get("sha256", "").lower()
    return File(
        filename=filename,
        url=re.sub(r"\s", "%20", url._replace(fragment="").geturl()),
        version=str(version),
        sha256=digest if re.fullmatch(r"[0-9a-f]{64}", digest) else None,
        size=package.size,
        uploaded=package.upload_time.date().isoformat() if package.upload_time else None,
        requires_python=package.requires_python,
        yanked=(package.yanked_reason or "") if package.is_yanked else None,
        has_metadata=bool(package.has_metadata),
    )
