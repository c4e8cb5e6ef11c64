#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'END'
./build.sh                        build the wheel into dist/ and the static site into site/
./build.sh demo [args]            run examples/source_report.py on CPython
./build.sh serve [port]           build the site and serve it on 127.0.0.1
./build.sh notebook [port]        build JupyterLite with examples/sweep.ipynb, and serve it on 127.0.0.1
./build.sh lint                   ruff, mypy, import-linter, eslint and tsc
./build.sh test                   lint, the next three parts, and a subset of `test minimum`
./build.sh test cpython [args]    one part, with arguments for pytest
./build.sh test browser [args]    (ANYWORKER_PYTEST_ARGS reaches the pytest inside Pyodide)
./build.sh test engines [args]    a smoke set in Chromium, Firefox, WebKit and Node.js, and on Pyodide 0.29
./build.sh test matrix [args]     all of tests/both on those five
./build.sh test minimum [args]    the CPython tests on the lowest declared version of each dependency
./build.sh test windows [args]    tests/both and tests/windows on CPython for Windows, under Wine
./build.sh chaos [args]           kill and freeze things under load, and check every answer
./build.sh bench [args]           measure anyworker against its peers
./build.sh faults                 put anyworker and its peers through the same faults

Tools are installed under .build/ on first use.
END
}

caller_directory=$PWD
cd "$(dirname "$0")"
build=$PWD/.build
unset PYTHONDONTWRITEBYTECODE # Or each process that a test or a benchmark starts would compile its imports again.
uv_version=0.14.0
oldest=3.11
newest=3.15
newest_first="$newest 3.14 3.13 3.12 $oldest"
windows_version=3.12
smoke_set=tests/engines/test_smoke.py
oldest_only="redis or postgres or manager or http or test_store or test_queue or test_cli or chaos or levelling"
oldest_only+=" or test_sqlite or workflow_faults or workflow_crashes or task_types or test_docs or installed_examples"

fail() { echo "build.sh: $*" >&2; exit 1; }

checksum() { find "$@" -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum; }

# remake OUTPUT KEY COMMAND...: run the command, unless the output was last made with the same key.
remake() {
  local output=$1 key=$2 stamp
  stamp=$build/stamps/$(echo "$output" | cksum | tr ' ' -)
  shift 2
  [[ -e $output && -f $stamp && $(<"$stamp") == "$key" ]] && return
  mkdir -p "$build/stamps"
  rm -f "$stamp"
  "$@" >&2 && echo "$key" >"$stamp"
}

# Tools

apt_install() {
  if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then
    fail "missing: $*. On Debian, run: sudo apt-get install $*"
  fi
  apt-get update -qq >&2 && DEBIAN_FRONTEND=noninteractive apt-get install -qqy "$@" >&2
}

need_chromium() {
  command -v chromium-headless-shell chromium chromium-browser google-chrome >/dev/null ||
    apt_install chromium-headless-shell
}

need_engines() {
  need_chromium
  command -v firefox-esr firefox >/dev/null || apt_install firefox-esr
  command -v WebKitWebDriver >/dev/null || apt_install webkit2gtk-driver
  command -v Xvfb >/dev/null || apt_install xvfb
}

need_redis() { command -v redis-server >/dev/null || apt_install redis-server; }

need_postgres() {
  compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || command -v initdb >/dev/null || apt_install postgresql
  PATH=$PATH:/usr/sbin command -v pgbouncer >/dev/null || apt_install pgbouncer
}

install_uv() {
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
  python3 -m venv --clear "$build/uv" && "$build/uv/bin/pip" install --quiet "uv==$uv_version"
}

need_uv() { remake "$build/uv" "$uv_version" install_uv; }

uv() { "$build/uv/bin/uv" --quiet --no-python-downloads "$@"; }

install_node_modules() {
  command -v npm >/dev/null || apt_install nodejs npm
  mkdir -p "$build/npm" && cp package.json "$build/npm/" &&
    npm install --prefix "$build/npm" --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel error &&
    rm -rf node_modules && ln -s .build/npm/node_modules node_modules
}

need_node_modules() { remake node_modules "$(checksum package.json)" install_node_modules; }

# Prints the path of that CPython. The oldest and the newest are fetched if micromamba is there to do it.
find_python() {
  local prefix=$build/python$1
  if [[ ! -x $prefix/bin/python ]]; then
    # Not through the `uv` function, whose --quiet would suppress the path.
    PYENV_VERSION=$1 "$build/uv/bin/uv" python find --system --no-project "cpython$1" 2>/dev/null && return
    [[ $1 == "$oldest" || $1 == "$newest" ]] && command -v micromamba >/dev/null || return
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "python=$1" >&2 || return
  fi
  echo "$prefix/bin/python"
}

newest_version() {
  local version
  for version in $newest_first; do
    find_python "$version" >/dev/null && break
  done
  echo "$version"
}

# Environments

install_group() {
  uv venv --clear --no-project --python "$3" "$build/$1" && uv pip install --python "$build/$1" --group "$2"
}

# environment NAME [GROUP] [PYTHON]: .build/NAME, holding a dependency group of pyproject.toml.
environment() {
  local name=$1 group=${2:-$1} python=${3:->=$oldest} pins
  pins=$(sed -n '/^\[dependency-groups/,/^\[tool/p' pyproject.toml | cksum)
  remake "$build/$name" "$python $pins" install_group "$name" "$group" "$python"
}

install_wheel() {
  uv pip install --python "$build/$1" --compile-bytecode --reinstall-package anyworker dist/*.whl &&
    touch "$build/$1/has-wheel"
}

# The same, plus the built wheel: nothing here runs anyworker from src/.
environment_with_wheel() {
  build_wheel && environment "$@" && remake "$build/$1/has-wheel" "$(checksum dist)" install_wheel "$1"
}

# The lowest versions are resolved alone, so that a test tool which needs a newer one is an error.
install_minimum() {
  uv pip compile --python "$1" --resolution lowest-direct --all-extras --no-deps pyproject.toml \
    >"$build/minimum.txt" &&
    uv venv --clear --no-project --python "$1" "$build/minimum" &&
    uv pip install --python "$build/minimum" --requirements "$build/minimum.txt" --group cpython-tests
}

install_windows_python() {
  command -v micromamba >/dev/null || fail "the Windows tests need micromamba, to fetch CPython for Windows"
  rm -rf "$build/windows" &&
    micromamba create --quiet --yes --prefix "$build/windows" --platform win-64 --channel conda-forge \
      "python=$windows_version" &&
    install_for_windows --group windows
}

install_for_windows() {
  uv pip install --target "$build/windows/Lib/site-packages" --only-binary :all: \
    --python-platform x86_64-pc-windows-msvc --python-version "$windows_version" "$@"
}

# Products

build_wheel() {
  remake dist "$(checksum src pyproject.toml README.md LICENSE)" uv build --wheel --clear
}

# build_site DIRECTORY GROUP [--bytecode=none|all]: the pages and Pyodide, with our wheel and the group's.
build_site() {
  local wheels=$build/wheels/$2 bytecode=$build/bytecode/${PYODIDE_PACKAGE:-pyodide} version
  version=$(newest_version)
  [[ $version != 3.11 ]] || fail "Pyodide's lock file tool needs Python 3.12 or newer, or micromamba to fetch it"
  build_wheel
  need_node_modules
  environment site site "$(find_python "$version")"
  remake "$wheels" "$(checksum pyproject.toml package.json)" \
    "$build/site/bin/python" -m tools.download_pyodide_wheels "$2" "$wheels"
  remake "$bytecode/python_stdlib.zip" "$(checksum package.json tools/in_pyodide/compile_stdlib.py)" \
    "$build/site/bin/python" -m tools.bytecode stdlib
  remake "$bytecode/wheels" "$(checksum dist tools package.json pyproject.toml)" \
    "$build/site/bin/python" -m tools.bytecode wheels dist/*.whl "$wheels"/cloudpickle-*.whl
  remake "$1" "$(checksum dist web examples tools package.json "$wheels")" \
    "$build/site/bin/python" -m tools.build_site "${@:3}" "$1" dist/*.whl "$wheels"/*.whl
}

# JupyterLite links to the Pyodide in site/, so a change to anyworker does not build it again.
build_jupyterlite() {
  local wheels=$build/wheels/pyodide-kernel
  environment jupyterlite
  remake "$wheels" "$(checksum pyproject.toml package.json)" \
    "$build/site/bin/python" -m tools.download_pyodide_wheels pyodide-kernel "$wheels"
  remake "$build/notebook-site" "$(checksum pyproject.toml examples/*.ipynb tools/build_jupyterlite.py "$wheels")" \
    "$build/jupyterlite/bin/python" -m tools.build_jupyterlite "$build/notebook-site" "$wheels"
}

# Commands

lint() {
  environment lint
  need_node_modules
  local bin=$build/lint/bin status=0
  "$bin/ruff" check || status=1
  "$bin/ruff" format --check || status=1
  "$bin/mypy" || status=1
  PYTHONPATH=src "$bin/lint-imports" --no-cache --no-logo || status=1
  node_modules/.bin/eslint || status=1
  node_modules/.bin/tsc || status=1
  return $status
}

# Sets $versions: the oldest CPython and the newest, each with an environment.
prepare_cpython() {
  local version python
  need_redis
  need_postgres
  versions=$(printf '%s\n' "$oldest" "$(newest_version)" | uniq)
  for version in $versions; do
    python=$(find_python "$version") || fail "the tests need Python $version, or micromamba to fetch it"
    environment_with_wheel "test$version" test "$python"
  done
}

prepare_minimum() {
  local python
  need_redis
  need_postgres
  python=$(find_python "$oldest") || fail "the tests need Python $oldest, or micromamba to fetch it"
  build_wheel
  remake "$build/minimum" "$python $(checksum pyproject.toml)" install_minimum "$python"
  remake "$build/minimum/has-wheel" "$(checksum dist)" install_wheel minimum
}

prepare_browser() {
  need_chromium
  need_redis
  build_site site pyodide
  build_site "$build/test-site" pyodide-test --bytecode=all
  build_jupyterlite
  environment_with_wheel browser
}

prepare_engines() {
  need_engines
  prepare_browser
  PYODIDE_PACKAGE=pyodide-029 build_site "$build/test-site-029" pyodide-029 --bytecode=all
}

test_windows() {
  command -v wine >/dev/null || apt_install wine wine64
  need_redis
  environment_with_wheel extras
  remake "$build/windows" "$windows_version $(checksum pyproject.toml)" install_windows_python
  remake "$build/windows/Lib/site-packages/anyworker" "$(checksum dist)" \
    install_for_windows --reinstall-package anyworker dist/*.whl
  exec "$build/extras/bin/python" -m tools.wine_pytest "$build/windows" "$build/wine" "$@"
}

test_cpython() {
  local version
  for version in $versions; do
    "$build/test$version/bin/python" -m pytest "$@" || return
  done
}

# test_browsers PATHS [args]
test_browsers() { "$build/browser/bin/python" -m pytest -o "testpaths=$1" "${@:2}"; }

# One or two quick tests for each dependency.
test_minimum_subset() {
  "$build/minimum/bin/python" -m pytest tests/cpython/test_redis_tls.py tests/cpython/test_http_api.py \
    tests/cpython/test_ways_to_start.py tests/both/test_rates_and_schedules.py tests/both/test_bus.py \
    tests/both/test_functions_and_values.py tests/both/test_tasks.py tests/cpython/test_postgres_transactions.py \
    -k "come_back_equal or psycopg_connection or tls or metrics or each_route or tqdm or (tick_adds and memory) or one_copy or functions_and_values"
}

# To keep the whole run short on two cores, the newest CPython leaves out the tests that
# match $oldest_only: servers, stores, the command line, docs and soak tests. `test cpython` runs them.
test_outside_chromium() {
  "$build/test$oldest/bin/python" -m pytest &&
    "$build/test${versions##*$'\n'}/bin/python" -m pytest -k "not ($oldest_only)" &&
    test_minimum_subset &&
    test_browsers "$smoke_set"
}

test_all() {
  local log=$build/chromium.log status=0
  lint
  prepare_cpython
  prepare_minimum
  prepare_engines
  echo "Chromium's tests run beside the others. Their output follows, and is in $log meanwhile."
  # A pipeline, since jobs in the background would ignore Ctrl-C.
  test_browsers tests/browser >"$log" 2>&1 | test_outside_chromium || status=1
  cat "$log"
  return $status
}

chaos() {
  need_chromium
  need_redis
  need_postgres
  build_site site pyodide
  environment_with_wheel browser
  exec "$build/browser/bin/python" -m tests.chaos "$@"
}

# bench MODULE [args]
bench() {
  local version python
  need_chromium
  need_redis
  need_postgres
  build_site "$build/bench-site" pyodide-bench
  build_site "$build/stock-site" pyodide-bench --bytecode=none
  if command -v micromamba >/dev/null; then # Without it, the rows beside threads are left out.
    export FREE_THREADED_PYTHON=$build/free-threaded/bin/python
    [[ -x $FREE_THREADED_PYTHON ]] ||
      micromamba create --quiet --yes --prefix "$build/free-threaded" --channel conda-forge python-freethreading >&2
  fi
  for version in $newest_first; do
    if python=$(find_python "$version") && environment_with_wheel "bench$version" bench "$python"; then
      exec "$build/bench$version/bin/python" -m "$@"
    fi
  done
  fail "found no Python on which the peers install"
}

run() {
  need_uv
  case "${1:-site} ${2:-}" in
    "site ") build_site site pyodide; echo "Built" dist/*.whl "and site/" ;;
    "demo "*)
      environment_with_wheel demo
      local example=$PWD/examples/source_report.py
      cd "$caller_directory" # so that paths among the arguments mean what the caller meant
      exec "$build/demo/bin/python" "$example" "${@:2}"
      ;;
    "serve "*)
      build_site site pyodide
      exec "$build/site/bin/python" -m tools.static_server site "${2:-8000}"
      ;;
    "notebook "*)
      build_site site pyodide
      build_jupyterlite
      exec "$build/site/bin/python" -m tools.static_server "$build/notebook-site" "${2:-8000}"
      ;;
    "lint ") lint ;;
    "test ") test_all ;;
    "test cpython") prepare_cpython; test_cpython "${@:3}" ;;
    "test browser") prepare_browser; test_browsers tests/browser "${@:3}" ;;
    "test engines") prepare_engines; test_browsers "$smoke_set" "${@:3}" ;;
    "test matrix") prepare_engines; test_browsers tests/engines "${@:3}" ;;
    "test minimum") prepare_minimum; "$build/minimum/bin/python" -m pytest "${@:3}" ;;
    "test windows") test_windows "${@:3}" ;;
    "chaos "*) chaos "${@:2}" ;;
    "bench "*) bench benchmarks "${@:2}" ;;
    "faults ") bench benchmarks.faults ;;
    *) usage >&2; exit 2 ;;
  esac
}

case ${1:-} in
  -h | --help | help) usage ;;
  *) run "$@" ;;
esac
