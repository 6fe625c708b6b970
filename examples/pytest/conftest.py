"""pytest exits 0 when every test was skipped, which would count as a pass. 125 says "untested"."""

import os


def pytest_sessionfinish(session, exitstatus):
    results = session.config.pluginmanager.get_plugin("terminalreporter").stats
    if "BISECT_OUT" in os.environ and exitstatus == 0 and not results.get("passed"):
        session.exitstatus = 125
        for skipped in results.get("skipped", [])[:1]:
            # The last line printed is taken for the reason.
            session.config.add_cleanup(lambda reason=skipped.longrepr[2]: print(reason))
