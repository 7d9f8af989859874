# What the scripts in this folder share. They run on Windows PowerShell 5.1 and on PowerShell 7.
Set-StrictMode -Version 3.0
$ErrorActionPreference = 'Stop'

$WinVerbs = @{
    Repository   = Split-Path -Parent $PSScriptRoot
    HardwareId   = 'ROOT\WinVerbs\Adapter'
    FirewallRule = 'WinVerbs-RoCEv2'
    Certificate  = 'CN=WinVerbs test signing'
    TrustStores  = 'Cert:\LocalMachine\Root', 'Cert:\LocalMachine\TrustedPublisher'
    TraceGuid    = '{0b6f5c1e-7a34-4d92-8c55-e1d2a9b04791}'
}

# PowerShell does not stop when a program fails.
function Invoke-Program([string] $Program, [string[]] $Arguments, [int[]] $Success = 0) {
    & $Program @Arguments
    if ($LASTEXITCODE -notin $Success) {
        throw "'$Program $Arguments' failed with exit code $LASTEXITCODE."
    }
}

function Get-NativeArchitecture {
    if ('ARM64' -in $env:PROCESSOR_ARCHITECTURE, $env:PROCESSOR_ARCHITEW6432) { 'arm64' } else { 'amd64' }
}

# Where build.ps1 leaves the driver package.
function Get-PackageFolder([string] $Architecture = (Get-NativeArchitecture)) {
    Join-Path $WinVerbs.Repository "target/package/$Architecture"
}

function Resolve-Package([string] $Package) {
    if (-not $Package) { $Package = Get-PackageFolder }
    if (-not (Test-Path -LiteralPath (Join-Path $Package 'winverbs.inf'))) {
        throw "There is no winverbs.inf in '$Package'. Run build.ps1, or name its output with -Package."
    }
    (Resolve-Path -LiteralPath $Package).ProviderPath
}

# Looks on the path, then in the WDK: where its variables say, or else where its installer puts it.
function Find-WdkTool([string] $Name) {
    $found = Get-Command $Name -CommandType Application -ErrorAction Ignore | Select-Object -First 1
    if ($found) { return $found.Source }
    $kit = if ($env:WDKContentRoot) { $env:WDKContentRoot } else { "${env:ProgramFiles(x86)}/Windows Kits/10" }
    $folders = $env:WDKBinRoot, $env:WDKToolRoot, $env:WindowsSdkBinPath, "$kit/bin", "$kit/Tools" |
        Where-Object { $_ -and (Test-Path -LiteralPath $_) }
    $runnable = @('x64', 'x86') + @(Get-NativeArchitecture)
    $found = $folders | ForEach-Object { Get-ChildItem -LiteralPath $_ -Recurse -Filter "$Name.exe" } |
        Where-Object { $_.Directory.Name -in $runnable } | Sort-Object FullName | Select-Object -Last 1
    if (-not $found) { throw "$Name.exe was not found. Install the WDK, or set WDKContentRoot." }
    $found.FullName
}

# The command carries the NetworkDirect provider inside itself.
function Find-WinVerbsCommand {
    $found = Get-Command winverbs -CommandType Application -ErrorAction Ignore | Select-Object -First 1
    if (-not $found) { throw "-NetworkDirect needs winverbs.exe on the path. Run 'cargo install --locked --path user/cli'." }
    $found.Source
}

function Get-Adapter {
    Get-PnpDevice -InstanceId 'ROOT\*' -ErrorAction Ignore |
        Where-Object { $_.HardwareID -contains $WinVerbs.HardwareId }
}

# What the driver has written to the System log since then. Each entry's last string is its own.
function Get-StartFailure([datetime] $Since) {
    $filter = @{ LogName = 'System'; StartTime = $Since }
    Get-WinEvent -FilterHashtable $filter -ErrorAction Ignore | Where-Object ProviderName -EQ 'winverbs' |
        ForEach-Object { $_.Properties | Select-Object -Last 1 -ExpandProperty Value }
}

# Says why the device has not started. Without an entry, Windows never ran the driver's code.
function Get-StartReport($Adapter, [datetime] $Since) {
    $causes = @(Get-StartFailure $Since)
    $cause = if ($causes) { "The driver says: $($causes -join '; ')." } else { "See $env:SystemRoot\INF\setupapi.dev.log." }
    "The device has not started: $($Adapter.Problem). $cause"
}
