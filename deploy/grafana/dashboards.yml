# The dashboard is deploy/helm/files/dashboard.json, because a chart reads only its own files.
apiVersion: 1
providers:
  - name: planserve
    type: file
    options:
      path: /etc/grafana/dashboards
