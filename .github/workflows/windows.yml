# What Wine cannot show: the real WDK, InfVerif, the driver in a real kernel, the Winsock catalog, and mpiexec.
name: Windows

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: pwsh

jobs:
  embedded:
    runs-on: windows-2025
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95.0
      - run: cargo test --locked -p winverbs -p winverbs-embedded -p winverbs-scenarios -p winverbs-cli
      - name: Lint the scripts
        run: Invoke-ScriptAnalyzer -Path inf -Severity Error, Warning -EnableExit

  networkdirect:
    runs-on: windows-2025
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95.0
      - run: cargo install --locked --path user/cli
      - name: Build the scenarios
        run: g++ -std=c++17 -static -Iuser/networkdirect/include (Get-Item tests/networkdirect/*.cpp).FullName -lws2_32 -o scenarios.exe
      - name: Run them with nothing installed
        run: winverbs run '--' ./scenarios.exe 127.0.0.1
      - name: Install the provider, twice
        run: winverbs networkdirect install && winverbs networkdirect install
      - name: Run them through the catalog
        run: ./scenarios.exe 127.0.0.1 && ./scenarios.exe ::1
      - name: Build an MS-MPI program
        run: |
          $PSNativeCommandUseErrorActionPreference = $true
          $mpi = Join-Path $env:RUNNER_TEMP msmpi
          & "$env:CONDA/Scripts/conda.exe" create --yes --prefix $mpi --override-channels --channel conda-forge msmpi=10.1.1
          gcc -include sal.h "-I$mpi/Library/include" tests/middleware/mpi-check.c "$mpi/Library/bin/msmpi.dll" -o mpi-check.exe
          Add-Content $env:GITHUB_PATH "$mpi/Library/bin"
      - name: Run two ranks with NetworkDirect as their only way, and see them fail without it
        env:
          MSMPI_DISABLE_SHM: 1
          MSMPI_DISABLE_SOCK: 1
          MSMPI_ND_ENABLE_FALLBACK: 0
        run: |
          $job = '-timeout', 300, '-n', 2, '-env', 'MPICH_NETMASK', '127.0.0.0/255.0.0.0', 'mpi-check.exe'
          mpiexec @job | Tee-Object -Variable said
          if ($LASTEXITCODE -or -not ($said -match 'all data is right on 2 ranks')) { throw 'The job has failed.' }
          winverbs networkdirect uninstall
          if ($LASTEXITCODE) { throw 'The provider cannot be removed.' }
          mpiexec @job
          if (-not $LASTEXITCODE) { throw 'The job has found another way than NetworkDirect.' }
          exit 0

  driver:
    runs-on: windows-2025
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { architecture: amd64, kit: x64, target: x86_64-pc-windows-msvc }
          - { architecture: arm64, kit: ARM64, target: aarch64-pc-windows-msvc }
    env:
      WDK_VERSION: 10.0.26100.6584
      Version_Number: 10.0.26100.0
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95.0 && rustup target add ${{ matrix.target }}
      - run: cargo install --locked cargo-wdk@0.2.0
      - name: Install the WDK
        run: |
          $kits = Join-Path $env:RUNNER_TEMP kits
          foreach ($kit in 'x64', '${{ matrix.kit }}' | Select-Object -Unique) {
              nuget install "Microsoft.Windows.WDK.$kit" -Version $env:WDK_VERSION -OutputDirectory $kits -ExcludeVersion
              if ($LASTEXITCODE) { exit $LASTEXITCODE }
          }
          Add-Content $env:GITHUB_ENV @(
              "WDKContentRoot=$kits\Microsoft.Windows.WDK.${{ matrix.kit }}\c\"
              "WDKBinRoot=$kits\Microsoft.Windows.WDK.x64\c\bin\$env:Version_Number"
              "WDKToolRoot=$kits\Microsoft.Windows.WDK.x64\c\tools\$env:Version_Number"
              "WindowsSdkBinPath=$kits\Microsoft.Windows.SDK.CPP\c\bin"
          )
      - name: Build, and check with InfVerif
        run: ./inf/build.ps1 -Architecture ${{ matrix.architecture }}
      - name: Test-sign
        run: ./inf/sign.ps1 -Package target/package/${{ matrix.architecture }}
      - uses: actions/upload-artifact@v4
        with:
          name: winverbs-${{ matrix.architecture }}-test-signed
          path: target/package/${{ matrix.architecture }}
      # Hosted runners start in test-signing mode, but cannot restart for Driver Verifier.
      - name: Install, test under the KMDF verifier, and remove
        if: matrix.architecture == 'amd64'
        run: |
          cargo install --locked --path user/cli
          g++ -std=c++17 -static -Iuser/networkdirect/include (Get-Item tests/networkdirect/*.cpp).FullName -lws2_32 -o scenarios.exe
          ./inf/install.ps1 -NetworkDirect
          ./inf/verify.ps1 -KmdfOnly
          $env:WINVERBS_HOST = 'driver'
          ./scenarios.exe 127.0.0.1
          if ($LASTEXITCODE) { throw 'The scenarios of NetworkDirect have failed.' }
          ./inf/uninstall.ps1 -NetworkDirect
