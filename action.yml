name: Set up WinVerbs
description: Installs the winverbs command, which runs RDMA programs on a machine with no RDMA hardware.
branding:
  icon: zap
  color: blue

inputs:
  version:
    description: The release to install. By default it is the one that this action belongs to.
    default: ""
  from:
    description: A folder or URL that holds the archive and SHA256SUMS. By default it is the release on GitHub.
    default: ""

outputs:
  libraries:
    description: The folder of libibverbs and librdmacm, with their headers in its `include`.
    value: ${{ steps.install.outputs.libraries }}

runs:
  using: composite
  steps:
    - id: install
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/packaging/install"
      env:
        INPUT_VERSION: ${{ inputs.version }}
        INPUT_FROM: ${{ inputs.from }}
        ACTION_REPOSITORY: ${{ github.action_repository }}
        ACTION_REF: ${{ github.action_ref }}
