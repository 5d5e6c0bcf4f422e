global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml # deploy/helm/files/alerts.yml, because a chart reads only its own files

scrape_configs:
  - job_name: planserve
    static_configs:
      - targets: ["planserve:8000"]
