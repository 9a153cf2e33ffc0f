name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow the tests' network namespaces
        run: |
          sudo apt-get install --yes strace iproute2
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  compose:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      COMPOSE_FILE: infra/compose.yaml
    steps:
      - uses: actions/checkout@v4
      - name: Choose secrets
        run: |
          for name in POSTGRES_PASSWORD S3_SECRET RAY_AUTH_TOKEN; do
            echo "$name=$(openssl rand -hex 32)" >> "$GITHUB_ENV"
          done
      - run: docker compose up --detach --build
      - name: Run a study on the two workers
        run: |
          docker compose exec -T ray-head timeout 300 sh -c 'until ray status; do sleep 3; done'
          docker compose exec -T ray-head recombo init demo -S data.rows=5000 \
            -S cluster.address=auto -S cluster.storage=s3://recombo/work -S train.workers=2
          docker compose exec -T --workdir /studies/demo ray-head recombo run
          docker compose exec -T ray-head test -s demo/outputs/report.html
      - if: failure()
        run: docker compose logs

  rayjob:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: helm/kind-action@v1
      - name: Validate the RayJob against KubeRay's schema
        run: |
          kubectl create -k "github.com/ray-project/kuberay/ray-operator/config/crd?ref=v1.6.2"
          kubectl wait --for condition=established crd/rayjobs.ray.io
          kubectl create --dry-run=server --validate=strict --filename infra/rayjob.yaml
