<#
.SYNOPSIS
Builds an unsigned driver package in target\package\<architecture>, and checks it with InfVerif.
.DESCRIPTION
Needs the WDK, LLVM and cargo-wdk: see docs/guides/windows-driver.md.
#>
[CmdletBinding()]
param([ValidateSet('amd64', 'arm64')] [string] $Architecture)
. "$PSScriptRoot/common.ps1"

if (-not $Architecture) { $Architecture = Get-NativeArchitecture }
$triple = @{ amd64 = 'x86_64-pc-windows-msvc'; arm64 = 'aarch64-pc-windows-msvc' }[$Architecture]
$crate = Join-Path $WinVerbs.Repository 'kernel/kmdf'
$infVerif = Find-WdkTool infverif

# cargo-wdk wants the template in the crate's folder, and names every file after the crate.
function Copy-Renamed([string] $From, [string] $To, [string] $OldName, [string] $NewName) {
    (Get-Content -LiteralPath $From) -creplace "\b$OldName(?=\.(sys|cat)\b)", $NewName |
        Set-Content -LiteralPath $To -Encoding Ascii
}
$template = Join-Path $crate 'winverbs_kmdf.inx'
Copy-Renamed "$PSScriptRoot/winverbs.inx" $template winverbs winverbs_kmdf
Push-Location -LiteralPath $crate
try {
    Invoke-Program cargo 'wdk', 'build', '--profile', 'release', '--target-arch', $Architecture,
    '--target-platform', 'windows', '--sign-mode', 'off'
    $metadata = Invoke-Program cargo 'metadata', '--format-version', '1', '--no-deps' | ConvertFrom-Json
} finally {
    Pop-Location
    Remove-Item -LiteralPath $template
}

$built = Join-Path $metadata.target_directory "$triple/release/winverbs_kmdf_package/winverbs_kmdf"
$package = Get-PackageFolder $Architecture
if (Test-Path -LiteralPath $package) { Remove-Item -LiteralPath $package -Recurse }
$null = New-Item -ItemType Directory -Path $package
$inf = Join-Path $package 'winverbs.inf'
Copy-Renamed "$built.inf" $inf winverbs_kmdf winverbs
Copy-Item -LiteralPath "$built.sys" -Destination (Join-Path $package 'winverbs.sys')
# The symbols keep the name that the binary records.
Copy-Item -LiteralPath "$built.pdb" -Destination $package

# The rules for signing by Microsoft, and those for a fully isolated driver.
foreach ($rules in '/h', '/w') { Invoke-Program $infVerif '/v', $rules, $inf }
Write-Output "Built $package. Next: sign.ps1."
