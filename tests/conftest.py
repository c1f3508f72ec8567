import os

import hypothesis

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Compiled kernels are kept between test runs, but not in the user's own cache."""
    os.environ.setdefault("WORKBENCH_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))
