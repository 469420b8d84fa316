"""Writes the Alembic revision that takes the ones before it to the tables as they are declared.

    python -m tests.store.revision 0002_regions "Add a tenant's region."

Read what it wrote, and hold it to the rule in store/migrate.py. Only the first revision gets the
ledger's guards by itself. Never change a revision that has been released.
"""

import argparse
import subprocess
import sys
import textwrap

from alembic import command
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine

from sublet.store import migrate
from sublet.store.tables import metadata
from testbed import guards

TEMPLATE = '''"""{summary}"""

import sqlalchemy as sa
from alembic import op

revision = "{number}"
down_revision = {previous!r}
floor = "{floor}"
{constants}

def upgrade() -> None:
{steps}
'''
INSTALL_GUARDS = """
    for statement in GUARDS[op.get_bind().dialect.name]:
        op.get_bind().exec_driver_sql(statement)"""


def source(number, summary):
    previous = max((known for known in migrate.revisions() if known < number), default=None)
    with create_engine("sqlite://").connect() as connection:
        config, floor = migrate.alembic_config(connection), number
        if previous:
            command.upgrade(config, previous)
            floor = ScriptDirectory.from_config(config).get_revision(previous).module.floor
        changes = produce_migrations(MigrationContext.configure(connection), metadata).upgrade_ops
    lines = render_python_code(changes).splitlines()
    steps = "\n".join(line for line in lines if "# ###" not in line)
    constants, steps = ("", steps) if previous else (_guards(), steps + INSTALL_GUARDS)
    return TEMPLATE.format(**locals())


def _guards():
    def literal(statement):
        pieces = textwrap.wrap(statement, 84, drop_whitespace=False, break_on_hyphens=False)
        return "\n".join(map(repr, pieces)) + ",\n"

    lists = (
        f"{dialect!r}: [{''.join(map(literal, guards.statements(dialect)))}],\n"
        for dialect in ("sqlite", "postgresql")
    )
    return f"\nGUARDS = {{{''.join(lists)}}}\n"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", help="the file's name without .py, starting with four digits")
    parser.add_argument("summary")
    arguments = parser.parse_args()
    path = migrate.SCRIPTS / "versions" / f"{arguments.name}.py"
    path.write_text(source(arguments.name.partition("_")[0], arguments.summary))
    subprocess.run([sys.executable, "-m", "ruff", "format", path], check=True)
    # Ruff cannot break a long string, such as a constraint's.
    if max(map(len, path.read_text().splitlines())) > 100:
        path.write_text(f"# ruff: noqa: E501\n{path.read_text()}")


if __name__ == "__main__":
    main()
