# Snakemake always applies this profile, and it overrides --profile. Cores and resources do not belong here.

# A step's dependencies are hashed into the path of its manifest. The other triggers would send finished runs back to the
# GPU queue after each upgrade.
rerun-triggers: [mtime]
rerun-incomplete: true
keep-going: true
# The ILP scheduler starts a solver for every decision, which these jobs do not need.
scheduler: greedy
# The workflow holds a lease instead, which a killed controller does not leave behind.
nolock: true
