from tests.fit.conftest import one_blas_thread, seeded, without_matplotlib  # noqa: F401
