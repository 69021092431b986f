import os
import uuid

import pytest
import sqlalchemy


@pytest.fixture
def postgres():
    """The URL, with its password, of an empty database."""
    if not (server := os.environ.get("SB3_EXT_TEST_POSTGRES")):
        pytest.skip("no PostgreSQL server: run `.ci/with-postgres make test`")
    engine, name = sqlalchemy.create_engine(server, isolation_level="AUTOCOMMIT"), f"study_{uuid.uuid4().hex}"
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield engine.url.set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    engine.dispose()


@pytest.fixture(params=["sqlite", "journal", "postgres"])
def storage(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return f"sqlite:///{tmp_path}/shared.db" if request.param == "sqlite" else str(tmp_path / "shared.log")
